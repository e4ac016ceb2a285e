"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

// Text from traces reaches the page only through `append`, which makes text nodes, and through `title`.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child || child === 0) node.append(child);
  return node;
}

function drawing(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

function fill(id, ...children) {
  const section = document.getElementById(id);
  section.append(...children.flat().filter(Boolean));
  section.hidden = false;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const value = key(item);
    if (!groups.has(value)) groups.set(value, []);
    groups.get(value).push(item);
  }
  return groups;
}

const muted = (...children) => element("p", { className: "muted" }, ...children);
const words = (name) => name.replaceAll("_", " ");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const rankLink = (rank, ...children) => element("button", { className: "link", onclick: () => showRank(rank) }, ...children);

function duration(microseconds) {
  if (microseconds < 0) return "";
  if (microseconds < 1e6) return `${(microseconds / 1e3).toFixed(microseconds < 1e4 ? 2 : 0)} ms`;
  return microseconds < 120e6 ? `${(microseconds / 1e6).toFixed(1)} s` : `${Math.round(microseconds / 60e6)} min`;
}

function rankRanges(numbers, limit = 3) {
  const runs = [];
  for (const number of numbers) {
    if (runs.length && runs.at(-1)[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  const texts = runs.slice(0, limit).map(([first, last]) => (first === last ? first : `${first}-${last}`));
  return texts.join(", ") + (runs.length > limit ? ", …" : "");
}

// Ranks and their records

const ranks = data.ranks.pid.map((pid, number) => ({
  number,
  pid,
  lateUs: data.ranks.late_us[number],
  ...Object.fromEntries(Object.entries(data.ranks.text).map(([name, column]) => [name, data.ranks.texts[column[number]]])),
}));

const forms = data.records.forms.map((form) => {
  const [name, detail, group, tensors, site, state, members] = form.map((index) => data.records.texts[index]);
  return { name, detail, group, tensors, site, state, members: Number(members) };
});

const PASSED = 2; // The standing of a rank that completed the operation at fault, whose record is gone.
const MARKS = { done: "✓", pending: "○", failed: "✕" };

function progressOf(state) {
  if (["timed_out", "failed", "aborted"].includes(state)) return "failed";
  return ["connecting", "launching", "queued", "started"].includes(state) ? "pending" : "done";
}

function windowOf(rank) {
  const numbers = data.records.windows[rank.number];
  if (!numbers) return null;
  const [start, total, anchor, standing] = numbers;
  const records = [];
  for (let at = 4; at < numbers.length; at += 4) {
    const [form, seq, member, durationUs] = numbers.slice(at, at + 4);
    const index = start + records.length;
    records.push({ ...forms[form], index, seq, member, durationUs, progress: progressOf(forms[form].state) });
  }
  return { records, total, anchor, standing };
}

function describeProcess(rank) {
  const state = rank.state === "unknown" ? "" : words(rank.state);
  const role = { culprit: "at fault", waiting: "only waiting" }[rank.role];
  return [role, rank.host, rank.pid && `pid ${rank.pid}`, rank.ending || state].filter(Boolean).join(" · ");
}

function recordTable({ records, anchor }) {
  const titles = ["Group", "Operation", "Seq", "Tensors", "State", "Took", "Call site"];
  const rows = records.map((record) => {
    const cells = [
      record.group,
      `${record.name} ${record.detail}`,
      (record.seq ? `#${record.seq}` : "") + (record.members > 1 ? ` (${record.member + 1}/${record.members})` : ""),
      record.tensors,
      `${MARKS[record.progress]} ${words(record.state)}`,
      duration(record.durationUs),
      record.site,
    ];
    const className = record.progress + (record.index === anchor ? " anchor" : "");
    return element("tr", { className }, cells.map((cell) => element("td", {}, cell)));
  });
  const head = element("thead", {}, element("tr", {}, titles.map((title) => element("th", {}, title))));
  return element("table", { className: "records" }, head, element("tbody", {}, rows));
}

function showRank(number) {
  const rank = ranks[number];
  const dialog = document.getElementById("rank");
  const window = windowOf(rank);
  const close = element("button", { className: "link", onclick: () => dialog.close() }, "Close");
  const title = element("h2", { id: "rank-title" }, `Rank ${number}`);
  dialog.replaceChildren(element("header", {}, title, element("span", { className: "muted" }, describeProcess(rank)), close));
  if (window?.records.length) dialog.append(element("div", {}, recordTable(window)));
  if (!window?.total) dialog.append(muted(window ? "Its trace holds no records." : "It left no readable trace."));
  else if (window.records.length < window.total) {
    const command = element("code", {}, `frnccl show ${data.location} --rank ${number}`);
    dialog.append(muted(`${window.records.length} of ${counted(window.total, "record")}. For all: `, command));
  }
  dialog.onclick = (event) => event.target === dialog && dialog.close();
  dialog.showModal();
  (dialog.querySelector("tr.anchor") ?? dialog.querySelector("tbody tr:last-child"))?.scrollIntoView({ block: "center" });
}

// Who waits for whom

const GRAPH_WIDTH = 1150;
const depthCount = new Set(data.waits.nodes.map((node) => node.depth)).size;
const NODE = { width: Math.min(290, (GRAPH_WIDTH + 52) / depthCount - 52), height: 66, gapX: 52, gapY: 12 };

function placeNodes(nodes) {
  const columns = [...groupBy(nodes, (node) => node.depth).values()];
  const heightOf = (column) => column.length * (NODE.height + NODE.gapY) - NODE.gapY;
  const height = Math.max(...columns.map(heightOf));
  columns.forEach((column, depth) =>
    column.forEach((node, row) => {
      node.x = depth * (NODE.width + NODE.gapX);
      node.y = (height - heightOf(column)) / 2 + row * (NODE.height + NODE.gapY);
    }),
  );
  return { width: columns.length * (NODE.width + NODE.gapX) - (columns.length > 1 ? NODE.gapX : 0), height };
}

function edgePath(from, to) {
  const middle = NODE.height / 2;
  if (from.x === to.x) {
    const [x, lane] = [from.x + NODE.width, from.y < to.y ? 1 : -1];
    const [y1, y2, reach] = [from.y + middle + 14 * lane, to.y + middle + 14 * lane, 34 + 10 * lane];
    return `M${x},${y1} C${x + reach},${y1} ${x + reach},${y2} ${x + 2},${y2}`;
  }
  const backward = from.x > to.x;
  const [x1, x2] = backward ? [from.x, to.x + NODE.width + 2] : [from.x + NODE.width, to.x - 2];
  const [y1, y2] = [from, to].map((node) => node.y + middle + (backward ? 0 : 20));
  return `M${x1},${y1} C${(x1 + x2) / 2},${y1} ${(x1 + x2) / 2},${y2} ${x2},${y2}`;
}

function waitNode(node) {
  const who = node.count === 1 ? `Rank ${node.ranks}` : `${counted(node.count, "rank")}: ${node.ranks}`;
  const box = element(
    "button",
    { className: `node ${node.role}`, title: `${who}\n${node.doing} ${node.place}`, onclick: () => showRank(node.first) },
    element("b", {}, node.role === "culprit" ? `✕ ${who}` : who),
    element("span", {}, node.doing),
    element("span", { className: "muted" }, node.place),
  );
  box.style.cssText = `left:${node.x}px; top:${node.y}px; width:${NODE.width}px; height:${NODE.height}px`;
  return box;
}

function drawWaits() {
  const { nodes, edges } = data.waits;
  if (!nodes.length) return;
  const size = placeNodes(nodes);
  const arrowhead = drawing(
    "marker",
    { id: "arrow", viewBox: "0 0 10 10", refX: 9, refY: 5, markerWidth: 6, markerHeight: 6, orient: "auto" },
    drawing("path", { d: "M0,0 L10,5 L0,10 z" }),
  );
  const arrows = edges.map(([from, to]) =>
    drawing("path", { class: nodes[from].role, d: edgePath(nodes[from], nodes[to]), "marker-end": "url(#arrow)" }),
  );
  const graph = element("div", { className: "graph" }, drawing("svg", size, arrowhead, arrows), nodes.map(waitNode));
  graph.style.cssText = `width:${size.width}px; height:${size.height}px`;
  fill("waits", element("div", { className: "scroll" }, graph));
}

// Ranks by host

const MAX_NUMBERED_RANKS = 256;
const MAX_NUMBERED_HOSTS = 8;
const RANKS_PER_BLOCK = 8;

// Once a job has failed all its ranks end, and only the deaths that caused the failure are news.
const jobRuns = ranks.some((rank) => rank.state === "alive");
const isEnded = (rank) => ["raised", "killed", "gone"].includes(rank.state) && (jobRuns || (data.deaths && rank.role === "culprit"));
const isUntraced = (rank) => rank.state === "no_trace";
const rankClasses = (rank) => `${rank.role}${isEnded(rank) ? " ended" : ""}${isUntraced(rank) ? " untraced" : ""}`;

function hostBlock(members) {
  const buttons = members.slice(0, MAX_NUMBERED_RANKS / 2).map((rank) =>
    element(
      "button",
      { className: `rank ${rankClasses(rank)}`, title: describeProcess(rank), onclick: () => showRank(rank.number) },
      rank.role === "culprit" ? `✕ ${rank.number}` : rank.number,
    ),
  );
  const { host } = members[0];
  return element("div", { className: "host" }, host && element("small", { title: host }, host), element("div", {}, buttons));
}

function overview(hosts) {
  const dot = (rank) => element("i", { className: rankClasses(rank), rank });
  const map = element("div", { className: "overview" }, hosts.map((members) => element("div", {}, members.map(dot))));
  map.onclick = ({ target }) => target.rank && showRank(target.rank.number);
  map.onmouseover = ({ target }) => {
    if (target.rank) target.title = `Rank ${target.rank.number} · ${describeProcess(target.rank)}`;
  };
  return map;
}

function mapToolbar() {
  const legend = [
    ["culprit", "✕", "at fault", (rank) => rank.role === "culprit"],
    ["waiting", "n", "only waiting", (rank) => rank.role === "waiting"],
    ["none", "n", "neither", (rank) => rank.role === "none"],
    ["none ended", "n", "process died", isEnded],
    ["none untraced", "n", "no trace", isUntraced],
  ].map(([classes, mark, meaning, applies]) => {
    const count = ranks.filter(applies).length;
    const sample = element("b", { className: `rank ${classes}` }, mark);
    return count ? element("span", {}, sample, `${meaning}: ${count.toLocaleString("en")}`) : null;
  });
  const input = element("input", { type: "number", min: 0, max: ranks.length - 1, required: true, placeholder: "Go to rank", ariaLabel: "Go to rank" });
  const onsubmit = (event) => {
    event.preventDefault();
    showRank(input.valueAsNumber);
  };
  return element("div", { className: "toolbar" }, legend, element("form", { onsubmit }, input));
}

function drawMap() {
  const hosts = [...groupBy(ranks, (rank) => rank.host || Math.floor(rank.number / RANKS_PER_BLOCK)).values()];
  const large = ranks.length > MAX_NUMBERED_RANKS;
  const atFault = hosts.filter((members) => members.some((rank) => rank.role === "culprit"));
  const numbered = large ? atFault.slice(0, MAX_NUMBERED_HOSTS) : hosts;
  if (!ranks.some((rank) => rank.host)) document.querySelector("#map .hint").append(" These dumps name no hosts.");
  fill("map", mapToolbar(), element("div", { className: "hosts" }, numbered.map(hostBlock)), large && overview(hosts));
}

// Stacks

const FRAMES_OF_CONTEXT = 2;
const baseName = (path) => path.split("/").at(-1);
const sameFrame = (a, b) => b && a.line === b.line && a.name === b.name && baseName(a.file) === baseName(b.file);

function stackPanel(panel, other) {
  const parting = other?.frames.length ? panel.frames.findIndex((frame, depth) => !sameFrame(frame, other.frames[depth])) : -1;
  const innermostOwn = panel.frames.findLastIndex((frame) => frame.own);
  const firstShown = (parting < 0 ? innermostOwn : Math.min(parting, innermostOwn)) - FRAMES_OF_CONTEXT;
  const runs = [];
  panel.frames.forEach((frame, depth) => {
    const fold = depth === parting ? "" : depth < firstShown ? "outer" : frame.own || innermostOwn < 0 ? "" : "library";
    if (runs.at(-1)?.fold !== fold) runs.push({ fold, lines: [] });
    const className = `frame${depth === parting ? " parts" : ""}${fold === "library" ? " muted" : ""}`;
    const place = frame.file.split("/").slice(-3).join("/");
    runs.at(-1).lines.push(element("div", { className, title: frame.file }, `${place}:${frame.line} in ${frame.name}`));
  });
  const body = runs.flatMap(({ fold, lines }) =>
    fold ? element("details", {}, element("summary", {}, counted(lines.length, `${fold} frame`)), lines) : lines,
  );
  const title = element("h3", {}, element("b", {}, panel.culprit ? `✕ ${panel.title}` : panel.title), ` ${panel.caption}`);
  return element("div", { className: `stack ${panel.culprit ? "culprit" : "none"}` }, title, element("div", { className: "frames" }, body));
}

function drawStacks() {
  for (const pair of data.stacks) {
    fill("stacks", element("div", { className: "pair" }, pair.map((panel, side) => stackPanel(panel, pair[1 - side]))));
  }
}

// Last operations

const COLUMNS = 6;
const MAX_BEFORE = data.troubled ? 4 : COLUMNS;
const ROWS_AT_FIRST = 12;

// A call is a lone record, or the members of a batch. They are keyed by their distance from the anchor.
function callsOf({ records, anchor, standing }) {
  const calls = [...groupBy(records, (record) => record.index - record.member).values()];
  const before = calls.filter((call) => call.at(-1).index < anchor).length;
  if (standing === PASSED) return new Map(calls.slice(before).map((call, position) => [position + 1, call]));
  return new Map(calls.map((call, position) => [position - before, call]));
}

function likeRanks(rows, offsets) {
  const essence = (call) => call?.map((record) => [record.name, record.group, record.seq, record.progress]);
  const key = ({ rank, window, calls }) =>
    JSON.stringify([rank.role, rank.side, window?.standing, offsets.map((offset) => essence(calls.get(offset)))]);
  const urgency = ([{ rank, window }]) => (rank.role === "culprit" ? 2 : window?.standing ? 1 : 0);
  return [...groupBy(rows, key).values()].sort((a, b) => urgency(b) - urgency(a) || b.length - a.length);
}

function callCell(call, alone, side, culprit) {
  const [first] = call;
  const slowest = call.find((record) => record.progress !== "done") ?? first;
  const label = (record) => `${MARKS[record.progress]} ${record.name}${alone ? ` ${record.detail}` : ""}`;
  const place = element("small", {}, `${first.seq ? `#${first.seq} · ` : ""}${first.group}`);
  const verdict = side && element("span", { className: "side" }, culprit ? `≠ ${side}` : side);
  const className = `cell ${culprit && side ? "failed" : culprit || slowest.progress === "done" ? slowest.progress : "pending"}`;
  if (first.members === 1) {
    const title = [label(first), first.group, first.tensors, words(first.state), first.site].filter(Boolean).join("\n");
    return element("div", { className, title }, element("span", {}, label(first)), place, verdict);
  }
  const members = call.map((record) =>
    element("div", { className: "member" }, element("span", {}, label(record)), element("small", {}, record.tensors)),
  );
  const summary = element("summary", {}, element("span", {}, `${MARKS[slowest.progress]} batch of ${first.members}`), place, verdict);
  return element("details", { className, open: Boolean(side) }, summary, members);
}

function gapCell({ rank, window }) {
  if (window?.standing === PASSED) {
    return element("div", { className: "cell done" }, element("span", {}, "✓ completed it"), element("small", {}, "by its counters"));
  }
  const text = !window ? "no trace" : rank.role === "culprit" ? "issued nothing more" : "nothing pending";
  const className = `cell absent${rank.role === "culprit" ? "" : " none"}`;
  return element("div", { className }, element("span", {}, rank.role === "culprit" ? `✕ ${text}` : text));
}

function operationRow(alike, offsets) {
  const [example] = alike;
  const { rank, calls } = example;
  const culprit = rank.role === "culprit";
  const numbers = rankRanges(alike.map((row) => row.rank.number));
  const who = element("b", {}, `${culprit ? "✕ " : ""}${alike.length > 1 ? "Ranks" : "Rank"} ${numbers}`);
  const head = element("th", { scope: "row" }, rankLink(rank.number, who), alike.length > 1 && element("small", {}, counted(alike.length, "rank")));
  const cells = offsets.map((offset) => {
    const call = calls.get(offset);
    const content = call ? callCell(call, alike.length === 1, !offset && rank.side, culprit) : !offset && gapCell(example);
    return element("td", { className: offset ? "" : "anchor" }, content);
  });
  return element("tr", { className: rank.role }, head, cells);
}

function columnTitle(offset) {
  if (!data.troubled) return offset === -1 ? "last" : `${-offset - 1} before`;
  return offset === 0 ? "where it goes wrong" : `${Math.abs(offset)} ${offset < 0 ? "before" : "after"}`;
}

function drawOperations() {
  const all = ranks.map((rank) => {
    const window = windowOf(rank);
    return { rank, window, calls: window ? callsOf(window) : new Map() };
  });
  let first = -MAX_BEFORE;
  while (first < 0 && !all.some(({ calls }) => calls.has(first))) first++;
  const offsets = Array.from({ length: COLUMNS }, (_, column) => first + column).filter((offset) => data.troubled || offset < 0);
  while (offsets.at(-1) > 0 && !all.some(({ calls }) => calls.has(offsets.at(-1)))) offsets.pop();
  const rows = likeRanks(all, offsets);

  const body = element("tbody", {});
  const more = element("button", { className: "link" });
  const showMore = (count) => {
    body.append(...rows.splice(0, count).map((alike) => operationRow(alike, offsets)));
    more.textContent = `Show more: ${counted(rows.flat().length, "rank")} in ${counted(rows.length, "row")}`;
    more.hidden = !rows.length;
  };
  more.onclick = () => showMore(4 * ROWS_AT_FIRST);
  showMore(ROWS_AT_FIRST);

  const titles = offsets.map((offset) => element("th", { className: offset ? "" : "anchor" }, columnTitle(offset)));
  const table = element("table", { className: "grid" }, element("thead", {}, element("tr", {}, element("td", {}), titles)), body);
  const meanings = ["✓ completed", "○ pending", "✕ failed or missing", "≠ differs from the rest"];
  const key = element("p", { className: "key muted" }, meanings.map((text) => element("span", {}, text)), more);
  fill("operations", element("div", { className: "scroll" }, table), key);
}

// Lateness

const MAX_BARS = 256;
const MAX_LABELLED_BARS = 32;

function drawLateness() {
  const latest = ranks.filter((rank) => rank.lateUs > 0).sort((a, b) => b.lateUs - a.lateUs);
  if (!latest.length) return fill("lateness", muted("No rank was measured to be late."));
  const perBar = Math.ceil(ranks.length / MAX_BARS);
  const bars = [...groupBy(ranks, (rank) => Math.floor(rank.number / perBar)).values()].map((bucket) => {
    const worst = bucket.reduce((a, b) => (b.lateUs > a.lateUs ? b : a));
    const bar = element("i", {});
    bar.style.height = `${(100 * worst.lateUs) / latest[0].lateUs}%`;
    const title = `Rank ${worst.number}: ${duration(worst.lateUs)}`;
    return element("button", { className: data.stragglers ? worst.role : "", title, tabIndex: -1, onclick: () => showRank(worst.number) }, bar);
  });
  const each = ranks.length <= MAX_LABELLED_BARS;
  const ticks = each ? ranks.map((rank) => rank.number) : ["rank 0", perBar > 1 ? `each bar: the latest of ${perBar} ranks` : "", ranks.length - 1];
  const spans = (texts) => texts.map((text) => element("span", {}, text));
  const chart = element(
    "div",
    { className: "chart" },
    element("div", { className: "scale" }, spans([duration(latest[0].lateUs), 0])),
    element("div", { className: data.stragglers ? "bars" : "bars calm" }, bars),
    element("div", { className: `axis${each ? " each" : ""}` }, spans(ticks)),
  );
  const list = latest.filter((rank) => rank.role === "culprit").slice(0, 8).map((rank) => element("div", {}, rankLink(rank.number, `Rank ${rank.number}`), `: ${duration(rank.lateUs)}`));
  fill("lateness", chart, data.stragglers ? element("p", {}, list) : muted("No rank is late by enough to matter."));
  if (data.stragglers) document.querySelector(".verdict").after(document.getElementById("lateness"));
}

drawWaits();
drawMap();
drawStacks();
drawOperations();
drawLateness();
document.querySelector("footer").append("Made by ", element("code", {}, `frnccl analyze ${data.location}`));
