// Draws one row per state, for the gestures, or per object. A span is [start index, exclusive end index, value].

const TEXT_COLOR = "#1c2430";
const MUTED_COLOR = "#586271";
const ROW_BACKGROUND = "#f6f7f9";
const MISMATCH_COLOR = "#d0182b";
const GESTURE_COLORS = ["#c9d2e3", "#dde3ee"];
const HATCH_GRADIENT = "repeating-linear-gradient(135deg, #9aa3b0 0 1px, #fff 1px 4px)";
const AXIS_HEIGHT = 18;
const MIN_VIEW_SECONDS = 3;
const AXIS_STEP_SECONDS = [0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600];

function createHatchPattern(context) {
  const tile = new OffscreenCanvas(6, 6);
  const tileContext = tile.getContext("2d");
  tileContext.fillStyle = "#fff";
  tileContext.fillRect(0, 0, 6, 6);
  tileContext.fillStyle = "#9aa3b0";
  for (let x = 0; x < 6; x++) tileContext.fillRect(x, 5 - x, 1, 1);
  return context.createPattern(tile, "repeat");
}

class Timeline {
  /**
   * @param {HTMLCanvasElement} canvas The visible canvas.
   * @param {object} report The page's data.
   * @param {Player} player Gives the playhead's position and the frames' timestamps.
   */
  constructor(canvas, report, player) {
    Object.assign(this, { canvas, report, player });
    this.startTime = player.getTime(0);
    this.endTime = player.getTime(report.times.length);
    this.viewStart = this.startTime;
    this.viewDuration = this.endTime - this.startTime;
    // The rows are drawn to an offscreen buffer only when the view changes, and copied under the playhead.
    this.buffer = document.createElement("canvas");
    this.context = this.buffer.getContext("2d");
    this.hatchPattern = createHatchPattern(this.context);
    // The frames after which others are missing, as in a damaged video. Their values do not extend over the gap.
    const maxInterval = Math.max(1, 3 * player.frameDuration);
    this.gapIndices = [...report.times.keys()].filter(index => player.getTime(index + 1) - player.getTime(index) > maxInterval);
  }

  getX(time) {
    const fraction = (time - this.viewStart) / this.viewDuration;
    return this.margin + (this.width - this.margin) * Math.min(1, Math.max(0, fraction));
  }

  getIndex(x) {
    const fraction = Math.max(0, x - this.margin) / (this.width - this.margin);
    return this.player.getIndex(this.viewStart + fraction * this.viewDuration);
  }

  getSpanBounds(start, end) {
    return [this.getX(this.player.getTime(start)), this.getX(this.player.getTime(end))];
  }

  zoom(factor) {
    this.viewDuration = Math.min(this.endTime - this.startTime, Math.max(MIN_VIEW_SECONDS, this.viewDuration / factor));
    this.panToPlayhead(0.5);
    this.drawPlayhead();
  }

  /** Pans so that the playhead is at `fraction` of the view's width. */
  panToPlayhead(fraction) {
    const targetStart = this.player.getTime(this.player.index) - fraction * this.viewDuration;
    this.viewStart = Math.max(this.startTime, Math.min(targetStart, this.endTime - this.viewDuration));
    this.drawRows();
  }

  drawPlayhead() {
    const time = this.player.getTime(this.player.index);
    if (time < this.viewStart || time >= this.viewStart + this.viewDuration) this.panToPlayhead(0.25);
    const context = this.canvas.getContext("2d");
    context.reset();
    context.drawImage(this.buffer, 0, 0);
    context.scale(devicePixelRatio, devicePixelRatio);
    for (const [color, width] of [["#fff", 4], [TEXT_COLOR, 2]]) {
      context.fillStyle = color;
      context.fillRect(Math.round(this.getX(time)) - width / 2, 0, width, this.height - AXIS_HEIGHT + 2);
    }
  }

  drawRows() {
    const { rows } = this.report;
    const getCssNumber = name => Number(getComputedStyle(this.canvas).getPropertyValue(name));
    const heights = rows.map(row => getCssNumber(row.labels ? "--labelled-row-height" : "--row-height"));
    this.margin = getCssNumber("--margin");
    this.width = this.canvas.clientWidth;
    this.height = heights.reduce((sum, height) => sum + height, AXIS_HEIGHT);
    this.canvas.style.height = `${this.height}px`;
    for (const canvas of [this.canvas, this.buffer]) {
      canvas.width = this.width * devicePixelRatio;
      canvas.height = this.height * devicePixelRatio;
    }
    this.context.scale(devicePixelRatio, devicePixelRatio);
    this.context.font = `${this.margin < 90 ? 11 : 12}px ${getComputedStyle(this.canvas).fontFamily}`;
    this.context.textBaseline = "middle";

    let top = 0;
    rows.forEach((row, index) => {
      this.drawRow(row, top, heights[index] - 4);
      top += heights[index];
    });
    this.drawAxis(top);
  }

  drawRow(row, top, height) {
    const barHeight = row.labels ? Math.round(0.66 * height) : height;
    this.context.fillStyle = TEXT_COLOR;
    this.context.fillText(formatName(row.name), 0, top + barHeight / 2 + 1, this.margin - 6);
    this.fillSpan(0, this.report.times.length, top, barHeight, ROW_BACKGROUND);
    if (row.kind === "state") this.drawState(row, top, barHeight);
    if (row.kind === "gesture") this.drawGestures(row, top, barHeight);
    if (row.kind === "object") this.drawAreas(row, top, barHeight);
    if (row.labels) this.drawLabels(row, top + barHeight + 1, height - barHeight - 1);
    for (const index of this.gapIndices) {
      const left = this.getX(this.player.getTime(index) + this.player.frameDuration);
      this.context.fillStyle = this.hatchPattern;
      this.context.fillRect(left, top, this.getX(this.player.getTime(index + 1)) - left, height);
    }
  }

  drawState(row, top, height) {
    const { stateColors, darkValues } = this.report;
    for (const [start, end, value] of row.spans) {
      this.fillSpan(start, end, top, height, value === "unknown" ? this.hatchPattern : stateColors.get(value));
    }
    for (const [start, end] of row.lowConfidence) this.fillSpan(start, end, top, Math.round(0.3 * height), "#fff");
    for (const [start, end, value] of row.spans) {
      const color = darkValues.includes(value) ? "#fff" : MUTED_COLOR;
      if (value !== "unknown") this.drawCaption(start, end, value, top + 0.6 * height, color);
    }
  }

  drawLabels(row, top, height) {
    const { stateColors } = this.report;
    for (const [start, end, value] of row.labels) this.fillSpan(start, end, top, height - 3, stateColors.get(value));
    for (const [start, end] of row.mismatches) this.fillSpan(start, end, top + height - 2, 2, MISMATCH_COLOR);
  }

  drawGestures(row, top, height) {
    row.spans.forEach(([start, end, gesture], index) => {
      this.fillSpan(start, end, top, height, GESTURE_COLORS[index % 2]);
      this.drawCaption(start, end, gesture, top + height / 2 + 1, TEXT_COLOR);
    });
  }

  /** Draws an object's areas as bars, normalized by their maximum. */
  drawAreas(row, top, height) {
    const maxArea = row.areas.reduce((a, b) => Math.max(a, b), 0);
    row.areas.forEach((area, sampleIndex) => {
      const end = row.starts[sampleIndex + 1] ?? this.report.times.length;
      const barHeight = area === null ? height : Math.max(2, (height * area) / maxArea);
      const fillStyle = area === null ? this.hatchPattern : this.report.objectColors.get(row.name);
      if (area !== 0) this.fillSpan(row.starts[sampleIndex], end, top + height - barHeight, barHeight, fillStyle, true);
    });
  }

  drawAxis(top) {
    const maxLabelCount = (this.width - this.margin) / 56;
    const step = AXIS_STEP_SECONDS.find(seconds => this.viewDuration / seconds < maxLabelCount) ?? this.viewDuration;
    this.context.fillStyle = MUTED_COLOR;
    for (let time = Math.ceil(this.viewStart / step) * step; this.getX(time) < this.width - 36; time += step) {
      this.context.fillRect(Math.round(this.getX(time)), top - 2, 1, 12);
      this.context.fillText(formatTime(time, step < 1 ? 1 : 0), this.getX(time) + 4, top + 8);
    }
  }

  /** Fills a span. `snapToPixels` avoids antialiasing seams between adjacent spans. */
  fillSpan(start, end, top, height, fillStyle, snapToPixels = false) {
    let [left, right] = this.getSpanBounds(start, end);
    if (left === right) return;
    if (snapToPixels) [left, right] = [Math.floor(left), Math.ceil(right)];
    this.context.fillStyle = fillStyle;
    this.context.fillRect(left, top, right - left, height);
  }

  /** Draws `text` in a span if it fits. */
  drawCaption(start, end, text, centerY, color) {
    const [left, right] = this.getSpanBounds(start, end);
    if (right - left < 16 || right - left < this.context.measureText(text).width + 8) return;
    this.context.fillStyle = color;
    this.context.fillText(text, left + 4, centerY);
  }
}
