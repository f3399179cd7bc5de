// A plotly chart in the page's colours, which follows the theme and its own width.

import { h } from "./dom.js";

const COLOURS = ["muted", "line", "card", "text", "accent", "faint", "good", "warn", "bad"];
const OUTLYING = 3;
let loading;

/** A report has plotly inside it. The dashboard fetches it for the first chart. */
function plotly() {
  loading ??= new Promise((resolve) => {
    if (window.Plotly) return resolve(window.Plotly);
    const onload = () => resolve(window.Plotly);
    const onerror = () => (loading = undefined);
    document.head.append(h("script", { src: "plotly.min.js", onload, onerror }));
  });
  return loading;
}

/**
 * `chart(colours, ...data)` gives `{traces, shapes, xTitle, yTitle, xRange, showsAll}`.
 * A click on a point goes to the link in its `customdata`.
 */
export function plot(chart) {
  const canvas = h(".canvas");
  const empty = h("p.empty", { hidden: true }, "Nothing has been scored yet.");
  const beyond = h("p.note.beyond");
  const element = h(".plot", canvas, beyond, empty);
  const closed = new AbortController();
  let data, shown;

  async function draw() {
    const Plotly = await plotly();
    if (!data || closed.signal.aborted) return;
    const colours = palette();
    const { traces, ...axes } = chart(colours, ...data);
    const values = traces.flatMap((trace) => trace.y).filter((value) => value > 0);
    const key = JSON.stringify([traces, axes, canvas.clientWidth]);
    empty.hidden = values.length > 0;
    if (key === shown || !values.length || !canvas.clientWidth) return;
    shown = key;
    const size = { width: canvas.clientWidth, height: canvas.clientHeight };
    const near = axes.showsAll ? values : withoutOutliers(values);
    const above = values.length - near.length;
    beyond.textContent = above ? `${above} off the top: double-click to see all` : "";
    const settings = { ...layout(colours, axes, near, above), ...size };
    await Plotly.react(canvas, traces, settings, {
      displayModeBar: false,
      doubleClick: "reset+autosize",
      showTips: false,
    });
    canvas.removeAllListeners?.("plotly_click");
    canvas.on?.("plotly_click", ({ points }) => (location.hash = points[0].customdata));
  }

  const observer = new ResizeObserver(draw);
  observer.observe(element);
  addEventListener("themechange", draw, { signal: closed.signal });
  return {
    element,
    update(...given) {
      data = given;
      draw();
    },
    close() {
      closed.abort();
      observer.disconnect();
      window.Plotly?.purge(canvas);
    },
  };
}

/** plotly reads some HTML in labels. */
export function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function palette() {
  const probe = document.body.appendChild(h("span"));
  const resolved = COLOURS.map((name) => {
    probe.style.color = `var(--${name})`;
    return [name, getComputedStyle(probe).color];
  });
  probe.remove();
  return Object.fromEntries(resolved);
}

function layout(colours, { xTitle, yTitle, xRange, shapes }, values, hasOutliers) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12 };
  const axis = (text) => ({
    title: { text, standoff: 8, font },
    gridcolor: colours.line,
    zeroline: false,
    automargin: true,
    ticklabelstandoff: 5,
  });
  return {
    font: { ...font, color: colours.muted },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 48, r: 8, t: 28, b: 40 },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    showlegend: true,
    shapes,
    hovermode: "closest",
    hoverlabel: {
      bgcolor: colours.card,
      bordercolor: colours.faint,
      font: { ...font, color: colours.text },
    },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    uirevision: "keep the zoom",
    xaxis: { ...axis(xTitle), showgrid: false, rangemode: "tozero", range: xRange },
    yaxis: { ...axis(yTitle), ...scale(values), ...(hasOutliers && range(values)) },
  };
}

/** One diverged trial would flatten all the rest. A steady fall from a poor start is kept. */
function withoutOutliers(values) {
  const sorted = values.toSorted((a, b) => a - b);
  const gap = sorted.findIndex(
    (value, at) => 2 * at > sorted.length && value > OUTLYING * sorted[at - 1],
  );
  return gap < 0 ? sorted : sorted.slice(0, gap);
}

function range(sorted) {
  const ends = [sorted[0] / 1.03, sorted.at(-1) * 1.03];
  return { range: scale(sorted).type === "log" ? ends.map(Math.log10) : ends };
}

/** Logarithmic once the values span a wide range, with ticks at round numbers. */
function scale(values) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const span = values.reduce((a, b) => Math.max(a, b)) / low;
  if (span < 2.5) return { type: "linear" };
  if (span > 1000) return { type: "log", exponentformat: "power" };
  const steps = span < 12 ? [1, 1.5, 2, 3, 4, 5, 7] : [1, 2, 5];
  const decades = [0, 1, 2, 3, 4].map((power) => 10 ** (Math.floor(Math.log10(low)) + power));
  return { type: "log", tickvals: decades.flatMap((decade) => steps.map((step) => step * decade)) };
}
