// Each step's candidates and what the options removed, and several strategies side by side.

function runOptions({ options }) {
  return Object.entries(options).map(([name, value]) => `${name}=${value}`).join(", ");
}

const runName = (run) => [t(`strategy.${run.strategy}`), runOptions(run)].filter(Boolean).join(": ");
const runTitle = (run, index) => `${index + 1}. ${t(`strategy.${run.strategy}`)}`;
const runPicker = (data, runs, run) => picker("run", t("strategy"), runs.map((each) => [data.runs.indexOf(each), runName(each)]), data.runs.indexOf(run));

function promptLine(data) {
  return el("p.prompt", { "data-key": "prompt", tabIndex: 0 }, el("span", el("span.place", t(data.continued ? "prompt" : "alignment.source")), data.prompt));
}

VIEWS.candidates = {
  section: "decoding",
  build(data) {
    const run = data.runs[state.run] ?? data.runs[0];
    if (!run.steps.length) return note(t("candidates.none"));
    const at = clamp(state.step ?? 0, 0, run.steps.length - 1);
    const [step, choose] = [run.steps[at], (i) => update({ step: i })];
    const shares = run.steps.map((each) => each.probability);
    return [
      note(t("candidates.about"), " ", t(`strategy.${run.strategy}.about`)),
      controls(runPicker(data, data.runs, run) ?? el("strong", runName(run)), picker("step", t("step"), run.steps.map((_, i) => [i, String(i + 1)]), at, { stepped: true })),
      promptLine(data),
      strip("written", t("alignment.written"), run.steps.map((each) => each.token), { shares, chosen: at, choose, describe: (i) => percent(shares[i]) }),
      candidateTable(run, step),
      el("ul.cuts", step.cuts.map((cut) => el("li", el("strong", t(`cut.${cut.by}`)), " ", t("cut", { removed: cut.removed, share: percent(cut.share), left: cut.left })))),
      run.steps.length > 1 && curves({
        key: "probabilities", title: t("candidates.curve"), width: Math.min(room, 860), height: 180, low: 0, high: 1, format: (share) => percent(share, 0),
        series: [{ name: t("candidates.model"), values: shares }], xs: range(shares.length, 1), xTitle: t("step"), marker: at + 1,
      }),
    ];
  },
};

function candidateTable(run, step) {
  const sampled = step.candidates[0].final !== null;
  const ruled = step.cuts.some((cut) => cut.by === "rules") || "repetition_penalty" in run.options;
  const tempered = "temperature" in run.options;
  const adjusted = (ruled || tempered) && [ruled && t("cut.rules"), tempered && t("cut.temperature")].filter(Boolean).join(" + ");
  const rows = step.candidates.map((each) => {
    const kind = each.id === step.id ? "chosen" : each.removed_by ? "removed" : "kept";
    const outcome = { chosen: `▶ ${t("candidates.written")}`, kept: "", removed: each.removed_by && `× ${t(`cut.${each.removed_by}`)}` }[kind];
    return el(`tr.${kind}`, cells(
      token(each.token), bar(each.probability), adjusted && bar(each.adjusted), sampled && bar(each.final, each.final ? undefined : "—"), el("span.outcome", outcome),
    ));
  });
  const rest = (name) => bar(Math.max(0, 1 - sum(step.candidates.map((each) => each[name]))), undefined, "rest");
  const others = el("tr", cells(t("candidates.others"), rest("probability"), adjusted && rest("adjusted"), sampled && rest("final"), ""));
  return table([t("token"), t("candidates.model"), adjusted && t("candidates.after", { what: adjusted }), sampled && t("candidates.final"), ""], [rows, others]);
}

VIEWS.compare = {
  section: "decoding",
  build(data) {
    const longest = largest(data.runs.map((run) => run.steps.length));
    return [
      note(t("compare.about")),
      promptLine(data),
      el("div.cards", data.runs.map((run, index) => runCard(run, index))),
      longest > 1 && curves({
        key: "compare", title: t("candidates.curve"), width: Math.min(room, 1000), low: 0, high: 1, format: (share) => percent(share, 0),
        series: data.runs.map((run, index) => ({ name: runTitle(run, index), values: run.steps.map((step) => step.probability) })), xs: range(longest, 1), xTitle: t("step"),
      }),
    ];
  },
};

function runCard(run, index) {
  // Only the finished text has whole characters, so the marks on tokens that are parts of one are undone here.
  const whole = (text) => text.replace(/.⟨(\d)\/\d⟩/gu, (found, part) => (part === "1" ? [...found][0] : ""));
  const spaced = run.steps.map((step, i) => (i ? whole(step.token) : whole(step.token).trimStart()));
  const typical = Math.exp(sum(run.steps.map((step) => Math.log(step.probability))) / (run.steps.length || 1));
  return el("article.card",
    el("h3", runTitle(run, index)),
    el("p.options", runOptions(run) || "\u00a0"),
    el("p.text", spaced.map((text, i) => (run.repeated.includes(i) ? el("mark", text) : text)), run.result.finish_reason === "length" && el("span.place", " …")),
    el("dl", el("dt", t("compare.repetition")), el("dd", bar(run.repetition, percent(run.repetition, 0), "warm")), el("dt", t("compare.typical")), el("dd", bar(typical, percent(typical, 0)))),
    button(`run-${index}`, t("compare.open"), () => update({ tab: "candidates", run: index })));
}
