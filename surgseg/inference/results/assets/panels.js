// Renders the legends, the readings of the current frame, and the event list.

function createChip(text, background) {
  const chip = createElement("span.chip", text);
  chip.style.setProperty("--swatch", background);
  return chip;
}

function createStateChip(report, value) {
  return createChip(value, value === "unknown" ? HATCH_GRADIENT : report.stateColors.get(value));
}

function getSpanValue(spans, index) {
  return spans.find(([start, end]) => start <= index && index < end)?.[2];
}

function renderLegends(report, timeline) {
  for (const [name, color] of report.objectColors) getElement("video-legend").append(createChip(formatName(name), color));

  const legend = getElement("timeline-legend");
  for (const value of report.stateColors.keys()) legend.append(createStateChip(report, value));
  if (report.rows.some(row => row.lowConfidence?.length)) {
    const text = `notched: under ${100 * report.confidenceThreshold}% sure`;
    legend.append(createChip(text, `linear-gradient(#fff 35%, ${MUTED_COLOR} 35%)`));
  }
  if (report.rows.some(row => row.labels)) {
    legend.append(createChip("thin bar: the labels", `linear-gradient(#fff 60%, ${MUTED_COLOR} 60%)`));
    legend.append(createChip("disagreement", `linear-gradient(#fff 75%, ${MISMATCH_COLOR} 75%)`));
  }
  if (!report.task) legend.append(createElement("span", "A bar's height is the object's area, relative to its maximum."));
  if (report.rows.some(row => row.areas?.includes(null))) legend.append(createChip("not measured", HATCH_GRADIENT));
  if (timeline.gapIndices.length) legend.append(createChip("missing frames", HATCH_GRADIENT));
}

function createConfidenceLabel(report, confidence) {
  const label = createElement("span.confidence.muted");
  if (confidence === null) return label;
  label.textContent = confidence >= 0.995 ? "over 99% sure" : `${Math.round(100 * confidence)}% sure`;
  label.classList.toggle("low-confidence", confidence < report.confidenceThreshold);
  return label;
}

function createStateCells(report, row, index) {
  const readingIndex = findFloorIndex(row.starts, index);
  const value = getSpanValue(row.spans, index);
  const label = getSpanValue(row.labels ?? [], index);
  const valueCell = createElement("span.value", createStateChip(report, value));
  if (label !== undefined && label !== value) valueCell.append(createElement("span.label", `labelled ${label}`));
  const reasonCell = createElement("span.reason.muted", row.reasons[readingIndex]);
  return [valueCell, createConfidenceLabel(report, row.confidences[readingIndex]), reasonCell];
}

function createGestureCells(report, row, index) {
  const gesture = getSpanValue(row.spans, index);
  const valueCell = gesture ? createElement("span.value", gesture) : createElement("span.unmeasured", "unknown");
  const confidence = row.confidences[findFloorIndex(row.starts, index)];
  const descriptionCell = createElement("span.reason.muted", row.descriptions[gesture] ?? "");
  return [valueCell, createConfidenceLabel(report, confidence), descriptionCell];
}

function createObjectCells(report, row, index) {
  const area = row.areas[findFloorIndex(row.starts, index)];
  if (area === null) return [createElement("span.unmeasured", "not measured")];
  if (!area) return [createElement("span.muted", "not in view")];
  const valueCell = createElement("span.value", createChip("in view", report.objectColors.get(row.name)));
  return [valueCell, createElement("span.area.muted", `${formatValue(area, "%")} of the frame`)];
}

function renderReadings(report, index) {
  const cellFactories = { state: createStateCells, gesture: createGestureCells, object: createObjectCells };
  const readings = report.rows.map(row => {
    const cells = cellFactories[row.kind](report, row, index);
    return createElement("div.reading", createElement("span.name", formatName(row.name)), ...cells);
  });
  getElement("readings").replaceChildren(...readings);
}

function renderEvents(report, player) {
  getElement("events-card").hidden = !report.task;
  for (const event of report.events ?? []) {
    const cells = [formatTime(report.times[event.index]), event.frame, event.kind, event.direction || event.hand, event.thing];
    const row = createElement("tr", ...cells.map(cell => createElement("td", cell)));
    row.tabIndex = 0;
    row.onclick = () => player.pauseAt(event.index);
    row.onkeydown = ({ key }) => {
      if (key === "Enter") row.click();
    };
    getElement("events").append(row);
  }
  if (!report.events?.length) {
    const text = report.events ? "None was detected." : "Not measured: the states were not known for long enough.";
    const cell = createElement("td.unmeasured", text);
    cell.colSpan = 5;
    getElement("events").append(createElement("tr", cell));
  }
}

/** Highlights the latest events at frame `index`, and scrolls the list, not the page, to them. */
function highlightEvents(report, index) {
  const eventIndices = (report.events ?? []).map(event => event.index);
  const lastRow = findFloorIndex(eventIndices, index);
  const rows = getElement("events").children;
  if (rows[lastRow]?.classList.contains("current")) return;
  for (const row of document.querySelectorAll("#events .current")) row.classList.remove("current");
  if (lastRow < 0) return;
  const firstRow = eventIndices.indexOf(eventIndices[lastRow]);
  for (let rowIndex = firstRow; rowIndex <= lastRow; rowIndex++) rows[rowIndex].classList.add("current");

  const list = document.querySelector(".scroll");
  const { offsetTop, offsetHeight } = rows[lastRow];
  const isVisible = offsetTop - offsetHeight >= list.scrollTop && offsetTop + offsetHeight <= list.scrollTop + list.clientHeight;
  if (!isVisible) list.scrollTop = offsetTop - list.clientHeight / 2;
}
