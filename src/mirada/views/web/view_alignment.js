// Which source tokens the decoder looked at as it wrote each token of a translation.

const QUICK_MEAN = 4e8; // multiplications; past this, the view opens on one layer

VIEWS.alignment = {
  section: "attention",
  build(data) {
    const chosen = chosenHead(data, { kinds: data.kinds.filter((each) => each.written) });
    const { maps, query } = chosen;
    const [count, queries, size] = chosen.layer.q.shape;
    const quick = maps.layers.length * count * queries * size * maps.keys.length < QUICK_MEAN;
    const allLayers = state.layer === MEAN || (state.layer === undefined && quick);
    const head = state.head === undefined ? MEAN : chosen.head;
    const wordsOnly = (state.wordsOnly ?? true) && maps.special.length < maps.keys.length;
    const weights = weightsOf(maps, allLayers ? maps.layers : [chosen.layer], head).slice();
    for (let i = 0; wordsOnly && i < queries; i++) {
      const own = rowOf(weights, i, maps.keys.length);
      for (const j of maps.special) own[j] = 0;
      const total = sum(own) || 1;
      own.forEach((weight, j) => (own[j] = maps.special.includes(j) ? NaN : weight / total));
    }
    const own = rowOf(weights, query, maps.keys.length).map((weight) => weight || 0);
    const pair = { weights, queries: maps.written, keys: maps.keys, query, key: chosenKey(own) };
    const [part, titles, most] = [excerpt(pair), [t("alignment.written"), t("alignment.source")], largest(own)];
    return [
      note(t("alignment.about")),
      controls(
        headPickers({ ...chosen, head }, { allLayers }),
        maps.special.length > 0 && toggle("wordsOnly", t("alignment.wordsOnly"), wordsOnly),
        !part.whole && toggle("zoom", t("zoom"), state.zoom),
      ),
      strip("source", titles[1], maps.keys, { shares: own.map((weight) => weight / most), describe: (j) => describePair(pair, query, j) }),
      strip("written", titles[0], maps.written, { chosen: query, choose: (i) => update({ query: i, key: undefined }) }),
      row(
        pairHeatmap(pair, state.zoom && part, { key: "alignment", title: t("tab.alignment"), titles, room: room >= 760 ? room * 0.6 - 28 : room }),
        pairLines(pair, part, { key: "alignment-lines", title: t("head.lines"), titles, room: room >= 760 ? room * 0.4 : room }),
      ),
      !part.whole && note(t("excerpt", { queries: part.rows.length, keys: part.columns.length })),
    ];
  },
};
