// Holds the current frame as an index into the run's frames. The video and all panels are synchronized to it.

/** Returns the index of the last element of the sorted `numbers` that is at most `limit`, or -1. */
function findFloorIndex(numbers, limit) {
  let low = -1;
  let high = numbers.length - 1;
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (numbers[middle] <= limit) low = middle;
    else high = middle - 1;
  }
  return low;
}

class Player {
  /**
   * @param {number[]} times Each frame's timestamp in seconds.
   * @param {HTMLVideoElement} video The overlay, which may have no source.
   * @param {() => void} onChange Called after each seek, and on each animation frame during playback.
   */
  constructor(times, video, onChange) {
    Object.assign(this, { times, video, onChange, index: 0 });
    const intervals = times.slice(1).map((time, index) => time - times[index]);
    this.frameDuration = intervals.sort((a, b) => a - b)[intervals.length >> 1] || 1 / 30;
    video.onplay = () => this.syncToVideo();
    // The video may have advanced since the last animation frame, so a pause seeks to the frame of the panels.
    video.onpause = () => this.seek(video.ended ? times.length - 1 : this.index);
    video.onloadedmetadata = () => this.seek(this.index);
    // The browser's native controls and the media keys also seek.
    video.onseeked = () => {
      const index = this.getIndex(video.currentTime);
      if (video.paused && !video.seeking && !video.ended && index !== this.index) this.seek(index);
    };
  }

  /** Returns a frame's start time. The index after the last frame gives the end of the run. */
  getTime(index) {
    return this.times[index] ?? this.times.at(-1) + this.frameDuration;
  }

  getIndex(time) {
    return Math.max(0, findFloorIndex(this.times, time + 1e-4));
  }

  pauseAt(index) {
    this.video.pause();
    this.seek(index);
  }

  togglePlayback() {
    if (!this.video.readyState) return;
    if (!this.video.paused) return this.video.pause();
    if (this.index === this.times.length - 1) this.seek(0);
    this.video.play().catch(() => {}); // rejects if a pause comes before playback starts
  }

  seek(index) {
    this.index = Math.min(this.times.length - 1, Math.max(0, index));
    // At a frame's exact start time, rounding can display the previous frame.
    const startTime = this.getTime(this.index);
    const offset = Math.min(0.01, (this.getTime(this.index + 1) - startTime) / 2);
    if (this.video.readyState) this.video.currentTime = startTime + offset;
    this.onChange();
  }

  syncToVideo() {
    if (this.video.paused) return;
    this.index = this.getIndex(this.video.currentTime);
    this.onChange();
    requestAnimationFrame(() => this.syncToVideo());
  }
}
