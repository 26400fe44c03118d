// Any matrix.

VIEWS.heatmap = {
  section: "heatmap",
  build(data) {
    const [values, rows, columns] = [unpack(data.values), data.rows.map(bare), data.columns.map(bare)];
    return heatmap({
      key: "heatmap", title: app.title || t("tab.heatmap"), values, room, fullWidth: true, scale: scaleFor(values),
      rows: { count: rows.length, labels: rows },
      columns: { count: columns.length, labels: columns },
      cursor: state.cell ?? [0, 0],
      choose: (...cell) => update({ cell }),
      describe: (i, j) => `${rows[i]}, ${columns[j]}: ${number(values[i * columns.length + j], 4)}`,
    });
  },
};
