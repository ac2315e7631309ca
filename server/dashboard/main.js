// main.js - polls the daemon and fills the page. Whatever the daemon says is set as text, never HTML.

import { drawBars, drawHeatMap, drawHistory } from "./charts.js";
import {
  balance, bytes, compact, interval, milliseconds, percent, randomNormal, subtract, sum, whole,
} from "./figures.js";

const POLL_MS = 1000;
const RECENT_SECONDS = 10;
const HISTORY_SECONDS = 120;

const $ = (selector) => document.querySelector(selector);

let model = null; // /v1/model, asked for again after any failure: the daemon may be another by then
let readings = []; // /v1/stats over the last RECENT_SECONDS, oldest first
let history = []; // an interval() for each poll of the last HISTORY_SECONDS
let marked = []; // where the last token sent went
const locators = new Map(); // from a canvas to what its last drawing returned

// Paths are relative, so that the page also works under a proxy's prefix.
async function call(path, body) {
  const key = sessionStorage.getItem("moed-key");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body,
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.timeout(30_000),
  });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `HTTP ${response.status}`), { status: response.status });
}

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function showTerms(list, terms) {
  const text = JSON.stringify(terms);
  if (list.dataset.shown === text) return; // so that a selection survives the next poll
  list.dataset.shown = text;
  list.replaceChildren(
    ...Object.entries(terms).map(([term, value]) => element("div", element("dt", term), element("dd", value))),
  );
}

function showStatus(text, live = false) {
  $("#status").textContent = text;
  $("#status").classList.toggle("live", live);
}

function adoptModel(description) {
  model = description;
  readings = [];
  history = [];
  document.title = `${model.name} · moed`;
  $("#name").textContent = model.name;
  $("#layer").replaceChildren(...model.layers.map(({ index }) => new Option(`Layer ${index}`, index)));
  randomizeToken();
  forgetRoute();
}

function showModel(stats) {
  const across = (key) => [...new Set(model.layers.map((layer) => layer[key].toLocaleString("en")))].join(", ");
  showTerms($("#model"), {
    Type: model.model_type,
    Layers: model.layers.length,
    Experts: across("experts"),
    "Per token": across("top_k"),
    Width: across("d_model"),
    "Expert width": across("d_hidden"),
    Weights: across("format") + (model.random_weights ? ", random" : ""),
    Kernels: model.kernels.join(", "),
    Memory: bytes(stats.memory.resident_bytes),
    "Tokens served": whole(stats.tokens),
    "Look-ahead hits": stats.look_ahead.guesses ? percent(stats.look_ahead.hit_rate) : "–",
  });
}

function showTile(id, value, unit, note, keys, format = compact) {
  const now = readings.at(-1).uptime_seconds;
  const span = Math.max(RECENT_SECONDS, now - (history[0]?.time ?? now));
  const series = keys.map((key) => history.map((point) => [now - point.time, point[key]]));
  $(`${id} strong`).textContent = format(value);
  $(`${id} .unit`).textContent = unit;
  $(`${id} .note`).textContent = note;
  drawHistory($(`${id} canvas`), series, span, format);
}

function showTiles() {
  const last = history.at(-1) ?? {};
  showTile("#throughput", last.tokens, "tokens/s", `${compact(last.requests)} requests/s`, ["tokens"]);
  showTile("#latency", last.p99, "ms", `median ${milliseconds(last.p50)} ms`, ["p99", "p50"], milliseconds);
  showTile("#batch", last.batchRequests, "requests", `${compact(last.batchTokens)} tokens`, ["batchRequests"]);
  showTile("#queue", last.queued, "tokens", `${compact(last.refused)} refused/s`, ["queued"]);
}

function showLoad() {
  const recent = $("#period :checked").value === "recent";
  const rows = readings.at(-1).layers.map(({ index, expert_tokens: running }, i) => {
    const counts = recent ? subtract(running, readings[0].layers[i].expert_tokens) : running;
    return { index, counts, ...balance(counts) };
  });
  const row = rows[$("#layer").selectedIndex];
  const assignments = sum(rows.map(({ total }) => total));

  $("#map-note").textContent = assignments
    ? `${whole(assignments)} assignments`
    : "No tokens in this period. Send one below, or run moed-load.";
  showTerms($("#balance"), {
    "Max / mean": row.total ? `${(row.max / row.mean).toFixed(2)}×` : "–",
    Entropy: row.total ? percent(row.entropy) : "–",
    Idle: `${row.idle} of ${row.counts.length}`,
  });
  locators.set($("#map"), drawHeatMap($("#map"), rows, row, marked));
  locators.set($("#bars"), drawBars($("#bars"), row, marked));
}

function render() {
  if (!model || readings.length === 0) return;
  showModel(readings.at(-1));
  showTiles();
  showLoad();
}

async function refresh() {
  const stats = await call("v1/stats");
  const restarted = stats.uptime_seconds < readings.at(-1)?.uptime_seconds;
  if (!model || restarted) adoptModel(await call("v1/model"));

  if (readings.length > 0) history.push(interval(stats, readings.at(-1)));
  readings.push(stats);
  while (stats.uptime_seconds - readings[1]?.uptime_seconds >= RECENT_SECONDS) readings.shift();
  history = history.filter(({ time }) => stats.uptime_seconds - time <= HISTORY_SECONDS);

  $("main").hidden = false;
  showStatus("Live", true);
  render();
}

function askForKey() {
  showStatus("Locked");
  $("#key-error").textContent = sessionStorage.getItem("moed-key") ? "That key was refused." : "";
  sessionStorage.removeItem("moed-key");
  $("main").hidden = true;
  $("#unlock").hidden = false;
  $("#key").select();
}

async function poll() {
  try {
    await refresh();
  } catch (error) {
    model = null;
    if (error.status === 401) return askForKey();
    showStatus(error.status ? error.message : "No answer; trying again");
  }
  setTimeout(poll, POLL_MS);
}

function randomizeToken() {
  const layer = model?.layers.find(({ index }) => String(index) === $("#layer").value);
  if (layer) $("#token").value = Array.from({ length: layer.d_model }, () => randomNormal().toFixed(2)).join(", ");
}

function forgetRoute(note = "See which experts of this layer take it.", kind = "note") {
  marked = [];
  $("#route").replaceChildren();
  Object.assign($("#probe-note"), { textContent: note, className: kind });
}

function showRoute({ experts, weights }, layer) {
  forgetRoute(`Layer ${layer} chose ${experts.length}, marked in the charts.`);
  marked = experts;
  for (const [i, expert] of experts.entries()) {
    const bar = element("i");
    bar.style.width = percent(weights[i] / Math.max(...weights));
    const weight = element("span", weights[i].toFixed(3));
    $("#route").append(element("li", element("span", `Expert ${expert}`), bar, weight));
  }
}

// Takes numbers as people paste them: with or without brackets, between commas or spaces.
function readToken() {
  return ($("#token").value.match(/[^\s,[\]]+/g) ?? []).map((word) => {
    if (!Number.isFinite(Number(word))) throw new Error(`“${word}” is not a finite number`);
    return Number(word);
  });
}

async function sendToken(event) {
  event.preventDefault();
  const layer = $("#layer").value;
  try {
    const token = readToken();
    if (token.length === 0) throw new Error("Type a token, or press Random");
    const reply = await call(`v1/layers/${layer}/forward`, JSON.stringify({ tokens: token }));
    if (layer === $("#layer").value) showRoute(reply, layer);
  } catch (error) {
    forgetRoute(error.message, "error");
  }
  render();
}

function selectLayer(index) {
  $("#layer").value = index;
  forgetRoute();
  render();
}

const locate = (event) => locators.get(event.target)?.(event.offsetX, event.offsetY) ?? {};

function showTooltip(event) {
  const { row, expert } = locate(event);
  const count = row?.counts[expert];
  const tooltip = $("#tooltip");
  tooltip.hidden = count === undefined;
  if (tooltip.hidden) return;

  const share = count ? `, ${(count / row.mean).toFixed(2)}× an even share` : "";
  tooltip.textContent = `Layer ${row.index}, expert ${expert}\n${whole(count)} tokens${share}`;
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${event.clientY - tooltip.offsetHeight - 10}px`;
}

$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header holds bytes, so the key goes as UTF-8, as it does from a shell.
  sessionStorage.setItem("moed-key", String.fromCharCode(...new TextEncoder().encode($("#key").value.trim())));
  $("#unlock").hidden = true;
  poll();
});
$("#probe").addEventListener("submit", sendToken);
$("#randomize").addEventListener("click", (event) => {
  randomizeToken();
  sendToken(event);
});
$("#layer").addEventListener("change", (event) => selectLayer(event.target.value));
$("#period").addEventListener("change", render);
$("#map").addEventListener("click", (event) => {
  const { row } = locate(event);
  if (row) selectLayer(row.index);
});
for (const canvas of [$("#map"), $("#bars")]) {
  canvas.addEventListener("pointermove", showTooltip);
  canvas.addEventListener("pointerleave", () => ($("#tooltip").hidden = true));
}
addEventListener("resize", render);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
poll();
