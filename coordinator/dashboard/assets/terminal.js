// Draws a job's output as a terminal would: colours, and the cursor's moves by which progress bars redraw themselves.
// Output only ever becomes text nodes. Every other control sequence, links and titles among them, is dropped.
"use strict";

const MAX_LINES = 10000;
const MAX_COLUMNS = 4000;
const MAX_CELLS = 2000000;
// The height of a job's terminal, which is as far as its cursor can go up.
const SCREEN_ROWS = 40;
const LONGEST_SEQUENCE = 4096;
const TOKEN = /([^\x00-\x1f\x7f]+)|\x1b\[([0-?]*)[ -/]*([@-~])|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b(?![[\]PX^_])[ -/]*[0-~]|[^]/y;
const UNFINISHED = /^\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)$/;
const FLAGS = { 1: "bold", 2: "dim", 3: "italic", 4: "underline", 7: "inverse" };
const ENDED_BY = { 22: ["bold", "dim"], 23: ["italic"], 24: ["underline"], 27: ["inverse"], 39: ["colour"], 49: ["ground"] };
const PLAIN = {};

// One of xterm's 256.
function palette(number) {
  if (number < 16) return `var(--ansi-${number})`;
  if (number >= 232) return `rgb(${Array(3).fill(8 + (number - 232) * 10)})`;
  return `rgb(${[36, 6, 1].map((step) => Math.floor((number - 16) / step) % 6).map((level) => level && 55 + level * 40)})`;
}

function restyled(before, codes) {
  let style = { ...before };
  while (codes.length > 0) {
    const code = codes.shift();
    const part = code % 20 >= 10 ? "colour" : "ground";
    if (code === 0) style = {};
    else if (code in FLAGS) style[FLAGS[code]] = true;
    else if (code in ENDED_BY) ENDED_BY[code].forEach((key) => delete style[key]);
    else if (code === 38 || code === 48) style[part] = codes.shift() === 5 ? palette(codes.shift()) : `rgb(${codes.splice(0, 3)})`;
    else if (code % 10 < 8 && [3, 4, 9, 10].includes(Math.floor(code / 10))) style[part] = palette((code % 10) + (code >= 90 ? 8 : 0));
  }
  return Object.keys(style).length > 0 ? style : PLAIN;
}

function styled(text, style) {
  if (style === PLAIN) return text;
  const span = document.createElement("span");
  span.className = Object.values(FLAGS).filter((flag) => style[flag]).join(" ");
  // The sixteen colours are pale, to be read on black. On one of them, only black can be read.
  if (style.ground?.startsWith("var")) style = { ...style, colour: "#0b0e13" };
  if (style.colour) span.style[style.inverse ? "backgroundColor" : "color"] = style.colour;
  if (style.ground) span.style[style.inverse ? "color" : "backgroundColor"] = style.ground;
  span.textContent = text;
  return span;
}

class Terminal {
  // Each line has its characters, their styles, its place in the log, and its element once it is drawn.
  lines = [];
  dirty = new Set();
  hasDropped = false;

  constructor(element) {
    this.element = element;
    this.restart();
  }

  // For output that does not go on from what came before.
  restart() {
    if (this.lines.at(-1)?.cells.length === 0) this.lines.pop().element?.remove();
    Object.assign(this, { row: this.lines.length, top: this.lines.length, column: 0, style: PLAIN, rest: "", decoder: new TextDecoder() });
  }

  note(text) {
    this.restart();
    this.style = { note: true };
    this.put(text);
    this.line().isNote = true;
    this.restart();
  }

  line() {
    while (this.lines.length <= this.row) {
      this.lines.push({ cells: [], styles: [], place: this.place });
      this.dirty.add(this.lines.at(-1));
    }
    this.dirty.add(this.lines[this.row]);
    return this.lines[this.row];
  }

  put(text) {
    let line = this.line();
    for (const character of text) {
      if (this.column >= MAX_COLUMNS) {
        [this.row, this.column] = [this.row + 1, 0];
        line = this.line();
      }
      while (line.cells.length < this.column) line.styles[line.cells.push(" ") - 1] = PLAIN;
      line.cells[this.column] = character;
      line.styles[this.column++] = this.style;
    }
  }

  erase(mode) {
    const line = this.line();
    if (mode === 1) line.cells.fill(" ", 0, this.column + 1);
    else line.cells.length = Math.min(line.cells.length, mode === 0 ? this.column : 0);
  }

  control(command, codes) {
    const count = codes[0] || 1;
    if (command === "m") this.style = restyled(this.style, codes);
    if (command === "K" || (command === "J" && codes[0] === 0)) this.erase(codes[0]);
    if (command === "J" && codes[0] === 0) this.lines.splice(this.row + 1).forEach((line) => (this.dirty.delete(line), line.element?.remove()));
    if (command === "s") this.saved = [this.line(), this.column];
    if (command === "u" && this.saved) [this.row, this.column] = [Math.max(this.lines.lastIndexOf(this.saved[0]), this.top, this.lines.length - SCREEN_ROWS), this.saved[1]];
    if ("AF".includes(command)) this.row = Math.max(this.row - count, this.top, this.lines.length - SCREEN_ROWS);
    if ("BE".includes(command)) this.row = Math.min(this.row + count, Math.max(this.row, this.lines.length));
    const columns = { C: this.column + count, D: this.column - count, G: count - 1, E: 0, F: 0 };
    this.column = Math.max(0, Math.min(columns[command] ?? this.column, MAX_COLUMNS));
  }

  // `place` is the attempt and the offset of these bytes.
  write(bytes, place) {
    const text = this.rest + this.decoder.decode(bytes, { stream: true });
    [this.rest, this.place, TOKEN.lastIndex] = ["", place, 0];
    for (let token; (token = TOKEN.exec(text)); ) {
      const [whole, plain, codes, command] = token;
      if (plain) this.put(plain);
      else if (command) /^[\d;:]*$/.test(codes) && this.control(command, codes.replace("::", ":").split(/[;:]/).map(Number));
      else if (whole === "\n") [this.row, this.column] = [(this.line(), this.row + 1), 0];
      else if (whole === "\x1b7" || whole === "\x1b8") this.control(whole === "\x1b7" ? "s" : "u", []);
      else if (whole === "\r") this.column = 0;
      else if (whole === "\b") this.column = Math.max(0, this.column - 1);
      else if (whole === "\t") this.column += 8 - (this.column % 8);
      else if (whole === "\x1b" && text.length - token.index < LONGEST_SEQUENCE && UNFINISHED.test(text.slice(token.index))) {
        this.rest = text.slice(token.index);
        break;
      }
    }
    this.trim();
  }

  trim() {
    let [kept, cells] = [0, 0];
    while (kept < Math.min(this.lines.length, MAX_LINES) && (cells < MAX_CELLS || kept <= SCREEN_ROWS)) cells += this.lines.at(-++kept).cells.length;
    const dropped = this.lines.splice(0, this.lines.length - kept);
    dropped.forEach((line) => (this.dirty.delete(line), line.element?.remove()));
    [this.row, this.top] = [this.row, this.top].map((row) => Math.max(0, row - dropped.length));
    this.hasDropped ||= dropped.length > 0;
  }

  draw() {
    for (const line of this.dirty) {
      const parts = [];
      for (let start = 0, end = 1; start < line.cells.length; end++) {
        if (end < line.cells.length && line.styles[end] === line.styles[start]) continue;
        parts.push(styled(line.cells.slice(start, end).join(""), line.styles[start]));
        start = end;
      }
      line.element ??= this.element.appendChild(document.createElement("div"));
      line.element.classList.toggle("note", line.isNote === true);
      line.element.replaceChildren(...parts);
    }
    this.dirty.clear();
  }
}
