// charts.js - the three kinds of chart, each drawn whole onto a canvas.
//
// A row is one layer's load: its index, its counts by expert, and their balance(). The heat map and
// the bars return a function from a point on the canvas to the { row, expert } under it.

import { compact, percent } from "./figures.js";

const GUTTER = 38; // left of a plot, for its labels
const FOOTER = 20; // below a plot, for its labels

// Clears the canvas, sizes it to the screen's pixels, and fetches the theme.
function begin(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const scale = devicePixelRatio;
  canvas.width = Math.round(width * scale);
  canvas.height = Math.round(height * scale);

  const style = getComputedStyle(canvas);
  const color = (name) => style.getPropertyValue(`--${name}`).trim();
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = `11px ${style.fontFamily}`;
  pen.textBaseline = "middle";

  return {
    pen, width, height, color, style,
    heat: heatScale(color("heat")),
    snap: (position) => Math.round(position * scale) / scale,
    label(text, x, y, align, fill = color("muted")) {
      pen.textAlign = align;
      pen.fillStyle = fill;
      pen.fillText(text, x, y);
    },
    box(x, y, w, h, radius, fill) {
      pen.fillStyle = fill;
      if (!radius) return pen.fillRect(x, y, w, h);
      pen.beginPath();
      pen.roundRect(x, y, w, h, radius);
      pen.fill();
    },
  };
}

// Maps a load, as a multiple of an even share from 1/8 to 8, to a fill and an ink legible on it.
function heatScale(ramp) {
  const stops = ramp.match(/\w{6}/g).map((hex) => hex.match(/../g).map((pair) => parseInt(pair, 16)));
  const SHADES = 96;
  const shades = Array.from({ length: SHADES + 1 }, (_, shade) => {
    const at = (shade / SHADES) * (stops.length - 1);
    const i = Math.min(Math.floor(at), stops.length - 2);
    const [r, g, b] = stops[i].map((from, c) => Math.round(from + (stops[i + 1][c] - from) * (at - i)));
    return { fill: `rgb(${r} ${g} ${b})`, ink: 0.3 * r + 0.6 * g + 0.1 * b > 140 ? "#1d1b22" : "#fff" };
  });
  return (ratio) => shades[Math.round(SHADES * Math.min(1, Math.max(0, (Math.log2(ratio) + 3) / 6)))];
}

// How many items apart to put labels: the smallest power of two of items, each pitch pixels wide,
// that covers at least this many pixels.
const labelStep = (pitch, pixels) => 2 ** Math.max(0, Math.ceil(Math.log2(pixels / pitch)));

// The least round number that is no smaller than value.
function roundUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 1.2, 1.6, 2, 2.4, 3, 4, 5, 6, 8, 10].find((step) => step * decade >= value);
}

function labelExperts({ label, height }, count, pitch) {
  for (let expert = 0; expert < count; expert += labelStep(pitch, 34))
    label(expert, GUTTER + (expert + 0.5) * pitch, height - 7, "center");
}

// Each series is an array of [seconds before now, value]; a NaN leaves a gap.
export function drawHistory(canvas, series, span, format) {
  const { pen, width, height, color, style, label, box } = begin(canvas);
  const peak = Math.max(0, ...series.flat().map(([, value]) => value || 0));
  const ceiling = peak > 0 ? roundUp(peak * 1.05) : 1;
  const top = 6, bottom = height - 16, right = width - 34;
  const place = ([age, value]) => [right * (1 - age / span), bottom - ((bottom - top) * value) / ceiling];

  for (const y of [top, bottom]) box(0, y, right, 1, 0, color("line"));
  if (peak > 0) label(format(ceiling), width, top, "right");
  label(0, width, bottom, "right");
  label(`${Math.round(span)} s ago`, 0, height - 5, "left");
  label("now", right, height - 5, "right");

  const wash = pen.createLinearGradient(0, top, 0, bottom);
  wash.addColorStop(0, style.color.replace("rgb", "rgba").replace(")", ", 0.28)"));
  wash.addColorStop(1, style.color.replace("rgb", "rgba").replace(")", ", 0.02)"));
  Object.assign(pen, { fillStyle: wash, strokeStyle: style.color, lineJoin: "round", lineCap: "round" });

  for (const [i, points] of series.entries()) {
    const runs = [[]];
    for (const point of points) {
      if (Number.isFinite(point[1])) runs.at(-1).push(place(point));
      else runs.push([]);
    }
    pen.lineWidth = i === 0 ? 1.75 : 1;
    for (const run of runs.filter((run) => run.length > 0)) {
      pen.beginPath();
      for (const [x, y] of [run[0], ...run]) pen.lineTo(x, y);
      pen.stroke();
      pen.lineTo(run.at(-1)[0], bottom);
      pen.lineTo(run[0][0], bottom);
      pen.fill();
    }
  }
}

// marked holds the experts of the selected row that the last token sent went to.
export function drawHeatMap(canvas, rows, selected, marked) {
  const rowPitch = Math.max(6, Math.min(64, Math.floor(380 / rows.length)));
  canvas.style.height = `${rows.length * rowPitch + FOOTER + 2}px`;

  const chart = begin(canvas);
  const { pen, width, color, heat, snap, label, box } = chart;
  const columns = Math.max(...rows.map((row) => row.counts.length));
  const pitch = (width - GUTTER - 2) / columns;
  const smaller = Math.min(pitch, rowPitch);
  const gap = smaller >= 24 ? 4 : smaller >= 12 ? 2 : smaller >= 7 ? 1 : 0;
  const rowGap = Math.max(gap, 1), idle = color("well");
  const cell = (y, expert) => {
    const left = snap(GUTTER + expert * pitch), right = snap(GUTTER + (expert + 1) * pitch);
    return [left, 2 + y * rowPitch, right - left - gap, rowPitch - rowGap];
  };

  for (const [y, row] of rows.entries()) {
    for (const [expert, count] of row.counts.entries()) {
      const [x, top, w, h] = cell(y, expert);
      const shade = count ? heat(count / row.mean) : { fill: idle };
      box(x, top, w, h, 1.5 * gap, shade.fill);
      if (count && w >= 44 && h >= 18)
        label(percent(count / row.total), x + w / 2, top + h / 2, "center", shade.ink);
    }
    const crowded = Math.abs(y - rows.indexOf(selected)) * rowPitch < 12;
    const middle = Math.max(6, 2 + (y + 0.5) * rowPitch - rowGap / 2);
    if (row === selected) label(`L${row.index} ▸`, GUTTER - 2, middle, "right", color("text"));
    else if (y % labelStep(rowPitch, 20) === 0 && !crowded) label(row.index, GUTTER - 10, middle, "right");
  }
  labelExperts(chart, columns, pitch);

  Object.assign(pen, { strokeStyle: color("teal"), lineWidth: 2 });
  pen.beginPath();
  for (const expert of marked) pen.roundRect(...cell(rows.indexOf(selected), expert), 1.5 * gap);
  pen.stroke();

  return (x, y) => ({ row: rows[Math.floor((y - 2) / rowPitch)], expert: Math.floor((x - GUTTER) / pitch) });
}

export function drawBars(canvas, row, marked) {
  const chart = begin(canvas);
  const { pen, width, height, color, heat, snap, label, box } = chart;
  const right = width - 32, pitch = (right - GUTTER) / row.counts.length;
  const gap = pitch < 3 ? 0 : Math.max(1, Math.round(pitch * 0.2));
  const top = 14, bottom = height - FOOTER, ceiling = roundUp(Math.max(row.max, 2));
  const level = (count) => snap(bottom - ((bottom - top) * count) / ceiling);

  for (const count of [0, ceiling / 2, ceiling]) {
    box(GUTTER, level(count), right - GUTTER, 1, 0, color("line"));
    label(compact(count), GUTTER - 8, level(count), "right");
  }
  for (const [expert, count] of row.counts.entries()) {
    const x = snap(GUTTER + expert * pitch + gap / 2), y = Math.min(level(count), bottom - 1);
    const w = snap(GUTTER + (expert + 1) * pitch - gap / 2) - x, radius = Math.min(6, w / 3);
    if (count) box(x, y, w, bottom - y, [radius, radius, 0, 0], heat(Math.max(0.7, count / row.mean)).fill);
    if (marked.includes(expert)) box(x + w / 2 - 3, y - 11, 6, 6, 3, color("teal"));
  }
  if (row.total > 0) {
    pen.strokeStyle = color("muted");
    pen.setLineDash([3, 4]);
    pen.beginPath();
    pen.moveTo(GUTTER, level(row.mean) + 0.5);
    pen.lineTo(right, level(row.mean) + 0.5);
    pen.stroke();
    label("even", width, level(row.mean), "right");
  }
  labelExperts(chart, row.counts.length, pitch);

  return (x) => ({ row, expert: Math.floor((x - GUTTER) / pitch) });
}
