// Renders a trial's report, and binds its buttons, keyboard shortcuts and pointer events to the player.

const ZOOM_FACTOR = 3;

/** Merges overlapping and adjacent spans, and returns the start index of each merged span. */
function getMergedStarts(spans) {
  const starts = [];
  let mergedEnd = -1;
  for (const [start, end] of spans.toSorted((a, b) => a[0] - b[0])) {
    if (start > mergedEnd) starts.push(start);
    mergedEnd = Math.max(mergedEnd, end);
  }
  return starts;
}

function isVisibilityChange(previousArea, area) {
  return (previousArea === 0 && area > 0) || (previousArea > 0 && area === 0);
}

/** Lists the kinds of navigation target, each with its shortcut key and its sorted frame indices. */
function listJumps(report) {
  const { rows } = report;
  const jumps = [];
  if (report.task) {
    jumps.push({ key: "E", name: "event", indices: (report.events ?? []).map(event => event.index) });
  } else {
    const changes = rows.flatMap(({ starts, areas }) =>
      starts.filter((_, sampleIndex) => isVisibilityChange(areas[sampleIndex - 1], areas[sampleIndex])),
    );
    jumps.push({ key: "E", name: "entry or exit", indices: changes.sort((a, b) => a - b) });
  }
  if (rows.some(row => row.mismatches)) {
    jumps.push({ key: "D", name: "disagreement", indices: getMergedStarts(rows.flatMap(row => row.mismatches ?? [])) });
  }
  const unknownSpans = rows.flatMap(row => row.spans ?? []).filter(([, , value]) => value === "unknown");
  const uncertainSpans = [...rows.flatMap(row => row.lowConfidence ?? []), ...unknownSpans, ...report.oodSpans];
  jumps.push({ key: "U", name: "unsure", indices: getMergedStarts(uncertainSpans), longName: "unsure or unknown interval" });
  return jumps;
}

/** Adds a jump's action, button and help entry. Returns a function that updates the button's disabled state. */
function addJump({ key, name, longName = name, indices }, player, actions) {
  const findNext = () => indices.find(index => index > player.index);
  const findPrevious = () => indices.findLast(index => index < player.index);
  actions.set(key, isBackward => {
    const target = isBackward ? findPrevious() : findNext();
    if (target !== undefined) player.pauseAt(target);
  });
  const button = createElement("button", name, createElement("kbd", key));
  button.onclick = ({ shiftKey }) => actions.get(key)(shiftKey);
  getElement("jumps").append(button);
  getElement("shortcuts").append(
    createElement("dt", createElement("kbd", key)),
    createElement("dd", `The next ${longName}; with `, createElement("kbd", "Shift"), ", the previous"),
  );
  return () => (button.disabled = findNext() === undefined);
}

/** Maps each uppercase key name to its action, which takes the state of the Shift key. */
function createActions(player, timeline) {
  const stepFrames = (direction, bySecond) => {
    const frameCount = bySecond ? Math.max(1, Math.round(1 / player.frameDuration)) : 1;
    player.pauseAt(player.index + direction * frameCount);
  };
  return new Map([
    [" ", () => player.togglePlayback()],
    ["ARROWLEFT", shiftKey => stepFrames(-1, shiftKey)],
    ["ARROWRIGHT", shiftKey => stepFrames(1, shiftKey)],
    ["HOME", () => player.pauseAt(0)],
    ["END", () => player.pauseAt(Infinity)],
    ["+", () => timeline.zoom(ZOOM_FACTOR)],
    ["=", () => timeline.zoom(ZOOM_FACTOR)],
    ["-", () => timeline.zoom(1 / ZOOM_FACTOR)],
  ]);
}

function bindControls(actions) {
  const keysById = { play: " ", video: " ", back: "ARROWLEFT", forward: "ARROWRIGHT", "zoom-in": "+", "zoom-out": "-" };
  for (const [id, key] of Object.entries(keysById)) getElement(id).onclick = ({ shiftKey }) => actions.get(key)(shiftKey);
  document.onkeydown = event => {
    const action = actions.get(event.key.toUpperCase());
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (event.key === " ") document.activeElement.closest("button")?.blur(); // otherwise Firefox also clicks it
    action(event.shiftKey);
  };
}

/** A click or a drag seeks. Hovering only previews the target time, so the panels stay in sync with the video. */
function bindPointer(timeline, player) {
  const { canvas } = timeline;
  const pointer = getElement("pointer");
  canvas.onclick = ({ offsetX }) => player.pauseAt(timeline.getIndex(offsetX));
  canvas.onpointermove = ({ offsetX, buttons, pointerType }) => {
    if (pointerType !== "mouse") return;
    const index = timeline.getIndex(offsetX);
    if (buttons) player.pauseAt(index);
    pointer.hidden = false;
    pointer.style.left = `${timeline.getX(player.getTime(index))}px`;
    pointer.replaceChildren(createElement("span", formatTime(player.getTime(index))));
  };
  canvas.onpointerleave = () => (pointer.hidden = true);
}

function renderHeader(report) {
  document.title = getElement("title").textContent = report.title || "surgseg report";
  const duration = formatTime(report.times.at(-1) - report.times[0], 0);
  const metadata = [report.task && formatName(report.task), duration, formatCount(report.frames.length, "frame"), report.model];
  getElement("subtitle").textContent = metadata.filter(Boolean).join(" · ");
  report.notices.forEach(addNotice);
}

function loadVideo(report) {
  getElement("video-figure").hidden = getElement("play").disabled = !report.video;
  if (!report.video) return;
  getElement("video").onerror = () => {
    getElement("video-figure").hidden = getElement("play").disabled = true;
    const text = `Keep \`${report.video}\` in the same directory as this page, and use a browser that plays H.264.`;
    addNotice({ title: "The video cannot be shown", text });
  };
  getElement("video").src = report.video;
}

function renderReport(report) {
  report.objectColors = new Map(report.objectColors);
  report.stateColors = new Map(report.stateColors);
  const player = new Player(report.times, getElement("video"), renderFrame);
  const timeline = new Timeline(getElement("timeline"), report, player);
  const actions = createActions(player, timeline);
  const jumpButtonUpdaters = listJumps(report).map(jump => addJump(jump, player, actions));

  function renderFrame() {
    const frameLabel = createElement("span.muted", `frame ${report.frames[player.index]}`);
    getElement("timestamp").replaceChildren(`${formatTime(player.getTime(player.index))} `, frameLabel);
    getElement("play-label").textContent = player.video.paused ? "Play" : "Pause";
    document.body.classList.toggle("playing", !player.video.paused);
    timeline.drawPlayhead();
    renderReadings(report, player.index);
    highlightEvents(report, player.index);
    for (const updateButton of jumpButtonUpdaters) updateButton();
  }

  function redraw() {
    timeline.drawRows();
    renderFrame();
  }

  renderHeader(report);
  loadVideo(report);
  renderLegends(report, timeline);
  renderEvents(report, player);
  renderMeasures(report);
  renderPaths(report);
  bindControls(actions);
  bindPointer(timeline, player);
  redraw();
  onresize = redraw;
}

loadData().then(renderReport);
