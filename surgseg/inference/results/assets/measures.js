// Renders a trial's measures with their descriptions and baselines, and the plots of its paths.

const PATH_PLOT_WIDTH = 480;

function renderMeasures(report) {
  getElement("baseline-note").textContent = describeBaseline(report);
  for (const group of report.measures) {
    const rows = group.values.map(measure => createMeasureRow(measure, group.unit, report.isComplete));
    const heading = createElement("h3", `${group.title} `, createElement("span.muted", getHeadingUnit(group)));
    const description = createElement("p.muted", group.description, describeCorrelations(group));
    const table = createElement("table", createElement("tbody", ...rows));
    getElement("measures").append(createElement("section", heading, description, table));
  }
}

function describeBaseline(report) {
  const baseline = report.measures.flatMap(group => group.values).find(measure => measure.jigsaws)?.jigsaws;
  const caveat = report.isComplete ? "" : " These measures do not cover the whole trial, so compare with care.";
  if (!baseline) return `This scene has no baseline; run several videos at once to compare them.${caveat}`;
  const trials = `${baseline.trials} complete JIGSAWS ${formatName(report.task)} trials`;
  return `Beside each is the interquartile range of ${trials}; for events and states, by their labels. So few trials give only rough correlations.${caveat}`;
}

function describeCorrelations(group) {
  const correlations = group.values.map(measure => measure.jigsaws?.rho).filter(rho => rho !== undefined);
  if (!correlations.length) return "";
  const text = correlations.map(rho => rho.toFixed(2).replace("-", "−")).join(" and ");
  return ` Rank correlation with JIGSAWS' skill ratings: ${text}.`;
}

function createMeasureRow(measure, unit, isComplete) {
  const isMeasured = measure.value !== null;
  const value = isMeasured
    ? createElement("td.value", formatValue(measure.value, unit))
    : createElement("td.value.unmeasured", "not measured");
  const baseline = createElement("td.baseline.muted");
  if (measure.majority !== null) baseline.append(`${formatValue(measure.majority, unit)} by always predicting the most frequent label`);
  if (measure.jigsaws) {
    const [low, , high] = measure.jigsaws.quartiles;
    if (isMeasured && isComplete && low < high) baseline.append(createRangeBar(measure.value, low, high));
    baseline.append(low < high ? `${formatValue(low, unit)} to ${formatValue(high, unit)}` : `mostly ${formatValue(low, unit)}`);
  }
  const row = createElement("tr", createElement("th", formatName(measure.subject)), value, baseline);
  row.dataset.column = measure.column;
  return row;
}

/** Creates a bar whose middle third spans `low` to `high`, with a marker at `value`. */
function createRangeBar(value, low, high) {
  const marker = createElement("span");
  const fraction = (1 + (value - low) / (high - low)) / 3;
  marker.style.left = `${100 * Math.min(1, Math.max(0, fraction))}%`;
  return createElement("span.range", marker);
}

function renderPaths(report) {
  const paths = report.paths.filter(path => path.segments.length && (path.isTip || !report.task));
  getElement("paths-card").hidden = !paths.length;
  for (const path of paths) {
    const color = report.objectColors.get(path.name);
    const caption = createElement("figcaption", createChip(`${formatName(path.name)}, ${path.isTip ? "tip" : "centre"}`, color));
    getElement("paths").append(createElement("figure", plotPath(path, color, report.aspectRatio), caption));
  }
}

function plotPath(path, color, aspectRatio) {
  const canvas = createElement("canvas");
  canvas.width = PATH_PLOT_WIDTH;
  canvas.height = PATH_PLOT_WIDTH / aspectRatio;
  const context = canvas.getContext("2d");
  Object.assign(context, { strokeStyle: color, lineWidth: 2, lineJoin: "round", lineCap: "round" });
  // A longer path is more transparent, so that dense regions stand out.
  const pointCount = path.segments.reduce((sum, points) => sum + points.length, 0);
  context.globalAlpha = Math.min(0.9, Math.max(0.08, 500 / pointCount));
  for (const points of path.segments) {
    for (let index = 1; index < points.length; index++) {
      context.beginPath();
      for (const [x, y] of [points[index - 1], points[index]]) context.lineTo(x * canvas.height, y * canvas.height);
      context.stroke();
    }
  }
  return canvas;
}
