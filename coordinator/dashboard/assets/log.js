// Fills a run's log pane from its feed, whose frames docs/api.md describes.
"use strict";

const GAPS = { L: "it passed the log's limit", F: "the host's disk was full", X: "its host lost it" };
// With so much read and no pause in sight, the pane skips to the end.
const MAX_BACKLOG = 4 << 20;

async function* frames(body) {
  const reader = body.getReader();
  for (let buffer = new Uint8Array(), chunk; !(chunk = await reader.read()).done; ) {
    const joined = new Uint8Array(buffer.length + chunk.value.length);
    joined.set(buffer);
    joined.set(chunk.value, buffer.length);
    for (buffer = joined; buffer.length >= 5; ) {
      const view = new DataView(buffer.buffer, buffer.byteOffset);
      const [tag, end] = [String.fromCharCode(buffer[0]), 5 + view.getUint32(1)];
      if (buffer.length < end) break;
      if (tag === "N") yield JSON.parse(new TextDecoder().decode(buffer.subarray(5, end)));
      if (tag === "O") {
        const [first, second] = [10, 18].map((start) => Number(view.getBigUint64(start)));
        yield { type: String.fromCharCode(buffer[9]), attempt: view.getUint32(5), first, second, bytes: buffer.subarray(26, end) };
      }
      buffer = buffer.subarray(end);
    }
  }
}

class LogPane {
  shown = 0;
  lineCount = 0;

  constructor(pane) {
    this.pane = pane;
    this.url = new URL(pane.dataset.feed, location.href);
    this.window = Number(pane.dataset.window);
    this.follows = this.url.searchParams.get("follow") === "true";
    [this.above, this.screen, this.below] = ["p", "div", "p"].map((tag) => pane.appendChild(document.createElement(tag)));
    this.terminal = new Terminal(this.screen);
  }

  // With no `from`, that attempt's end. A `from` that is a guess may be in the middle of a line.
  link(text, attempt, from, isGuess) {
    const [link, url] = [document.createElement("a"), new URL(location.href)];
    for (const key of ["job", "replica"]) url.searchParams.set(key, this.url.searchParams.get(key));
    url.searchParams.set("attempt", attempt);
    for (const [key, value] of [["from", from], ["guess", isGuess]]) value === undefined ? url.searchParams.delete(key) : url.searchParams.set(key, value);
    url.hash = "log";
    return Object.assign(link, { href: url, textContent: text });
  }

  drawSoon() {
    this.drawing ??= requestAnimationFrame(() => {
      const { pane, terminal } = this;
      const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 24;
      const top = terminal.lines.find((line) => line.place)?.place;
      if (top && (top.offset > 0 || terminal.hasDropped)) {
        // A step must be shorter than a window, however short the lines are.
        const step = Math.ceil(Math.min(this.window / 2, (this.shown / (this.lineCount + 1)) * (MAX_LINES / 4) || 1));
        this.above.replaceChildren(this.link("Start", top.attempt, 0), " · ", this.link("Earlier", top.attempt, Math.max(0, top.offset - step), 1));
      } else if (top?.attempt > 1) {
        this.above.replaceChildren(this.link(`Attempt ${top.attempt - 1}`, top.attempt - 1));
      }
      terminal.draw();
      if (this.follows && isAtEnd) pane.scrollTop = pane.scrollHeight;
      this.drawing = null;
    });
  }

  // False once the pane has all that it is to show.
  take(frame) {
    const { terminal, next } = this;
    if (frame.type === "start" && !next) {
      this.next = { attempt: frame.attempt, offset: frame.offset };
      // A tail starts in the middle of a line, and perhaps of a character or a colour.
      this.isMidLine = (this.follows || new URL(location.href).searchParams.has("guess")) && frame.offset > 0;
      if (frame.attempt > 1) terminal.note(`Attempt ${frame.attempt}`);
    } else if (frame.type === "run") {
      this.below.textContent = this.hasOutput ? "" : this.next?.offset > 0 ? "The log ends before this." : frame.run.finished_at ? "It printed nothing." : "No output yet.";
    } else if (frame.type === "incomplete") {
      terminal.note(`The last ${frame.missing} bytes are still on its host`);
    } else if (frame.type === "D" || frame.type in GAPS) {
      if (frame.attempt !== next.attempt) terminal.note(`Attempt ${frame.attempt}`);
      this.next = { attempt: frame.attempt, offset: frame.type === "D" ? frame.first + frame.bytes.length : frame.second };
      if (frame.type === "D") return this.show(frame);
      terminal.note(`${frame.second - frame.first} bytes are missing here: ${GAPS[frame.type]}`);
    }
    return frame.type !== "done";
  }

  // In pieces of whole lines, so that the place of each line is roughly known, and a window ends before its top is dropped.
  show({ attempt, first, bytes }) {
    let start = this.isMidLine ? bytes.findIndex((byte) => byte === 10 || byte === 13) + 1 : 0;
    [this.isMidLine, this.hasOutput, this.below.textContent] = [false, true, ""];
    while (start < bytes.length) {
      const isFull = this.shown >= this.window || this.terminal.lines.length > MAX_LINES / 2;
      if (!this.follows && isFull && (this.terminal.column === 0 || this.shown >= 2 * this.window)) {
        this.below.replaceChildren(this.link("Later", attempt, first + start));
        return false;
      }
      const most = bytes.subarray(start, start + 4096);
      const piece = most.subarray(0, most.lastIndexOf(10) + 1 || most.length);
      this.terminal.write(piece, { attempt, offset: first + start });
      this.lineCount += piece.reduce((count, byte) => count + (byte === 10), 0);
      this.shown += piece.length;
      start += piece.length;
    }
    return true;
  }

  // False when there is no more to read.
  async read(signal) {
    const url = new URL(this.url);
    if (this.next) {
      url.searchParams.set("from_attempt", this.next.attempt);
      url.searchParams.set("from_offset", this.next.offset);
    }
    const answer = await fetch(url, { signal });
    if (answer.headers.get("content-type") !== "application/octet-stream") {
      const refusal = new DOMParser().parseFromString(await answer.text(), "text/html");
      this.below.textContent = refusal.querySelector("[role=alert] p")?.textContent ?? "";
      return answer.status === 429 || answer.status >= 500;
    }
    let backlog = 0;
    for await (const frame of frames(answer.body)) {
      const goesOn = this.take(frame);
      this.drawSoon();
      if (!goesOn) return false;
      backlog = frame.bytes?.length >= this.window ? backlog + frame.bytes.length : 0;
      if (backlog > MAX_BACKLOG) {
        this.terminal.note("Skipped ahead to keep up; the download has everything");
        this.next = null;
        break;
      }
    }
    return true;
  }

  async run() {
    for (let goesOn = true; goesOn && this.pane.isConnected; await pause(REFRESH_PAUSE)) {
      await untilVisible();
      const reading = new AbortController();
      const leave = () => (document.hidden || !this.pane.isConnected) && reading.abort();
      for (const event of ["visibilitychange", "berth:refreshed"]) document.addEventListener(event, leave, { signal: reading.signal });
      // After a cut it goes on from where it was.
      goesOn = await this.read(reading.signal).catch(() => true);
      reading.abort();
    }
  }
}

function fillLogPane() {
  const pane = document.querySelector("[data-feed]:empty");
  if (pane) new LogPane(pane).run();
}

fillLogPane();
document.addEventListener("berth:refreshed", fillLogPane);
