// Helpers for both pages. Names and reasons are user input, so all text is inserted as text nodes, never as markup.

const getElement = id => document.getElementById(id);

/** Decodes the page's embedded data: base64 of gzip of JSON. */
async function loadData() {
  const bytes = Uint8Array.from(atob(getElement("data").textContent), character => character.charCodeAt(0));
  const jsonStream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(jsonStream).json();
}

/** Creates an element. `createElement("td.muted", "text", node)` has the class "muted" and two children. */
function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children);
  return element;
}

/** Formats an identifier for display: "left_hold" becomes "left hold". */
function formatName(name) {
  return name.replaceAll("_", " ").replace(/^(left|right)grasper$/, "$1 grasper");
}

function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Formats a duration: 83.467 becomes "1:23.47". */
function formatTime(seconds, decimals = 2) {
  const scale = 10 ** decimals;
  const scaledSeconds = Math.round(seconds * scale);
  const remainder = ((scaledSeconds % (60 * scale)) / scale).toFixed(decimals);
  return `${Math.floor(scaledSeconds / (60 * scale))}:${remainder.padStart(decimals ? 3 + decimals : 2, "0")}`;
}

/** Rounds to three significant digits, or to an integer from 100 up. With the unit "%", `value` is a fraction. */
function formatValue(value, unit) {
  const number = unit === "%" ? 100 * value : value;
  const rounded = Math.abs(number) >= 100 ? Math.round(number) : Number(number.toPrecision(3));
  return String(rounded).replace("-", "−") + (unit === "%" ? "%" : "");
}

/** Returns the unit for a group's heading. A percent sign goes with each value instead. */
function getHeadingUnit(group) {
  return group.unit === "%" ? "" : group.unit;
}

/** Appends a warning to the header. Backticks in `text` delimit code. */
function addNotice({ title, text }) {
  const fragments = text.split("`").map((fragment, index) => (index % 2 ? createElement("code", fragment) : fragment));
  getElement("notices").append(createElement("p.notice", createElement("strong", `${title}. `), ...fragments));
}
