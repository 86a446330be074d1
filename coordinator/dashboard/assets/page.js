// What every page does: its theme, the session's key in its forms, local times, and keeping itself up to date.
"use strict";

const THEMES = ["auto", "light", "dark"];
const REFRESH_PAUSE = 1000;
const LONGEST_RETRY = 5000;

// Storage can be forbidden.
function stored(name, value) {
  try {
    if (value !== undefined) localStorage.setItem(name, value);
    return localStorage.getItem(name) ?? "";
  } catch {
    return "";
  }
}

const pause = (millis) => new Promise((resolve) => setTimeout(resolve, millis));

// A browser has six connections to a host, so a tab that is not shown holds none.
async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  const button = document.getElementById("theme");
  if (button) button.textContent = `Theme: ${theme}`;
}

const CLOCK = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});

function localize(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    time.title = date.toString();
    if (time.className === "local" && date.getFullYear() === new Date().getFullYear()) time.textContent = CLOCK.format(date);
  }
}

const keyOf = (node) => (node instanceof Element ? (node.getAttribute("data-key") ?? node.getAttribute("id")) : null);

// Changes only what differs, so that focus, selection, scrolling and what was typed all stay.
function morph(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  const isKept = old.hasAttribute("data-keep") && fresh.hasAttribute("data-keep") && old.dataset.feed === fresh.dataset.feed;
  if (isKept || old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const identity = (node) => `${node.nodeName} ${keyOf(node)} ${node.dataset?.feed}`;
  const spares = new Map();
  for (const node of old.childNodes) spares.set(identity(node), [...(spares.get(identity(node)) ?? []), node]);
  const wanted = [...fresh.childNodes].map((node) => {
    const match = spares.get(identity(node))?.shift();
    if (match) morph(match, node);
    return match ?? node;
  });
  for (const node of [...spares.values()].flat()) node.remove();
  wanted.forEach((node, place) => old.childNodes[place] !== node && old.insertBefore(node, old.childNodes[place] ?? null));
}

// Gives the revision that the page is now at least as new as.
async function refresh(seen) {
  const change = await fetch(`/changes?seen=${seen}`);
  const revision = change.headers.get("content-type") === "application/json" ? (await change.json()).revision : "";
  const answer = await fetch(location.href);
  if (answer.status === 429 || answer.status >= 500) throw new Error(answer.statusText);
  const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
  // The session has ended, or what the page was about is gone.
  if (!fresh.querySelector("main[data-live]")) location.reload();
  else {
    localize(fresh);
    document.title = fresh.title;
    const focused = document.activeElement;
    morph(document.querySelector("main"), fresh.querySelector("main"));
    // A row that moves loses it.
    if (document.activeElement !== focused) focused?.focus({ preventScroll: true });
    document.dispatchEvent(new Event("berth:refreshed"));
  }
  return revision;
}

async function stayCurrent() {
  const outage = document.getElementById("outage");
  for (let seen = "", failures = 0, lastHeard = new Date(); ; ) {
    await pause(Math.min(REFRESH_PAUSE * (1 + failures), LONGEST_RETRY));
    await untilVisible();
    try {
      [seen, failures, lastHeard] = [await refresh(seen), 0, new Date()];
    } catch {
      [seen, failures] = ["", failures + 1];
      outage.textContent = `The coordinator does not answer. This page is as of ${CLOCK.format(lastHeard)}; jobs go on.`;
    }
    outage.hidden = failures < 2;
  }
}

setTheme(stored("berth-theme") || THEMES[0]);

document.addEventListener("formdata", (event) => {
  if (event.target.getAttribute("method") === "post") event.formData.set("key", stored("berth-key"));
  else for (const [name, value] of [...event.formData]) if (value === "") event.formData.delete(name);
}, true);

document.addEventListener("keydown", (event) => {
  const question = event.key === "Escape" && document.querySelector("details.confirm[open]");
  if (question) {
    question.open = false;
    question.querySelector("summary").focus();
  }
});

document.addEventListener("DOMContentLoaded", () => {
  const welcome = document.getElementById("signed-in");
  if (welcome) {
    stored("berth-key", welcome.dataset.key);
    location.replace(welcome.href);
  }
  const current = () => document.documentElement.dataset.theme;
  setTheme(current());
  document.getElementById("theme")?.addEventListener("click", () => {
    setTheme(THEMES[(THEMES.indexOf(current()) + 1) % THEMES.length]);
    stored("berth-theme", current());
  });
  localize(document);
  if (document.querySelector("main[data-live]")) stayCurrent();
});
