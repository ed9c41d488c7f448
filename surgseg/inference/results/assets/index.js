// Renders a study's table: one row per trial, and the medians of each task.

const STATUS_DESCRIPTIONS = {
  failed: "There is no result.",
  outdated: "The last batch failed for these trials, so their rows are from an earlier run.",
  incomplete: "The run did not cover the whole video; remove the cause, and run the batch again.",
  "unfamiliar scene": "The video is unlike the model's training data; the report says what to do.",
  "partly unknown": "The states are unknown for part of the time; the report shows where.",
  "mixed models": "The model changed during the run; the report says where.",
};

const isComplete = trial => trial.status === "complete";

function computeMedian(numbers) {
  const sorted = numbers.toSorted((a, b) => a - b);
  return sorted.length ? (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2 : null;
}

function getMeasuredValues(column, trials) {
  return trials.map(trial => column.values[trial.index]).filter(value => value !== null);
}

function createValueCell(value, column) {
  const cell = value === null ? createElement("td.unmeasured", "–") : createElement("td", formatValue(value, column.unit));
  cell.classList.toggle("first", column.isFirst);
  cell.dataset.column = column.column;
  return cell;
}

function createBar(value, { minimum, maximum }) {
  const bar = createElement("div.bar");
  bar.style.width = `${(100 * (value - minimum)) / (maximum - minimum)}%`;
  return bar;
}

function createTrialRow(trial, columns, showTask) {
  const name = createElement(trial.link ? "a" : "span", trial.trial);
  if (trial.link) name.href = trial.link;
  const heading = createElement("th", name);
  if (showTask) heading.append(createElement("div.muted", formatName(trial.task)));
  if (!isComplete(trial)) heading.append(createElement("div.status", trial.status));

  const row = createElement(isComplete(trial) ? "tr" : "tr.partial", heading);
  for (const column of columns) {
    const value = column.values[trial.index];
    const cell = createValueCell(value, column);
    if (value !== null && isComplete(trial) && column.minimum < column.maximum) cell.append(createBar(value, column));
    row.append(cell);
  }
  return row;
}

function renderMedians(trials, columns, tasks) {
  for (const task of tasks) {
    const taskTrials = trials.filter(trial => isComplete(trial) && trial.task === task);
    if (!taskTrials.length) continue;
    const taskSuffix = tasks.length > 1 ? `, ${formatName(task) || "no task"}` : "";
    const heading = createElement("th", `Median of ${taskTrials.length}${taskSuffix}`);
    const cells = columns.map(column => createValueCell(computeMedian(getMeasuredValues(column, taskTrials)), column));
    getElement("medians").append(createElement("tr", heading, ...cells));
  }
}

/** Creates a heading that sorts the trials by `getKey`; a second click reverses the order. Null keys sort last. */
function createSortHeading(text, trials, getKey) {
  const button = createElement("button", text);
  const heading = createElement("th", button);
  button.onclick = () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of getElement("columns").children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const sorted = trials.filter(trial => getKey(trial) !== null).sort((a, b) => sign * (getKey(a) - getKey(b)));
    const unmeasured = trials.filter(trial => getKey(trial) === null);
    getElement("trials").append(...[...sorted, ...unmeasured].map(trial => trial.row));
  };
  return heading;
}

function renderHeadings(groups, columns, trials) {
  for (const group of groups) {
    const heading = createElement("th.first", `${group.title} `, createElement("span.muted", getHeadingUnit(group)));
    heading.colSpan = group.columns.length;
    getElement("groups").append(heading);
    getElement("descriptions").append(createElement("dt", group.title), createElement("dd", group.description));
  }
  getElement("columns").append(createSortHeading("Trial", trials, trial => trial.index));
  for (const column of columns) {
    const heading = createSortHeading(formatName(column.subject), trials, trial => column.values[trial.index]);
    heading.classList.toggle("first", column.isFirst);
    getElement("columns").append(heading);
  }
}

function renderNotices(trials, models) {
  for (const [status, description] of Object.entries(STATUS_DESCRIPTIONS)) {
    const matches = trials.filter(trial => trial.status === status);
    if (!matches.length) continue;
    const details = ["failed", "outdated"].includes(status) ? [...new Set(matches.map(trial => trial.problem))] : [];
    if (status !== "failed") details.push("Excluded from the medians.");
    addNotice({ title: `${formatCount(matches.length, "trial")}: ${status}`, text: [description, ...details].join(" ") });
  }
  if (models.length > 1) {
    const text = "Their measures differ too. Run all trials with one `--model` to compare them.";
    addNotice({ title: "Different models", text });
  }
}

function renderStudy({ title, table, trials, groups }) {
  trials.forEach((trial, index) => (trial.index = index));
  const results = trials.filter(trial => trial.status !== "failed");
  const tasks = [...new Set(results.map(trial => trial.task))];
  const models = [...new Set(results.map(trial => trial.model))].filter(Boolean);
  const columns = groups.flatMap(group =>
    group.columns.map((column, index) => {
      const values = getMeasuredValues(column, trials.filter(isComplete));
      const range = { minimum: Math.min(0, ...values), maximum: Math.max(...values) };
      return { ...column, ...range, unit: group.unit, isFirst: index === 0 };
    }),
  );

  document.title = getElement("title").textContent = title;
  const metadata = [formatCount(trials.length, "trial"), ...tasks.map(formatName), ...models];
  getElement("subtitle").textContent = metadata.filter(Boolean).join(" · ");
  Object.assign(getElement("table-file"), { href: table, textContent: table });
  renderNotices(trials, models);
  renderHeadings(groups, columns, trials);
  for (const trial of trials) trial.row = createTrialRow(trial, columns, tasks.length > 1);
  getElement("trials").append(...trials.map(trial => trial.row));
  renderMedians(trials, columns, tasks);
}

loadData().then(renderStudy);
