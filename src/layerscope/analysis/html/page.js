// Draws the report from the data of data.py. Names reach the page as text nodes, or escaped for Plotly.
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("runs").textContent);
const COLOURS = ["#1f77b4", "#ff7f0e"];
const CONFIG = { responsive: true, displaylogo: false };
const CURVES = { rms: "RMS", mean: "mean", std: "standard deviation", absmax: "largest size", zeros: "share of zeros", nonfinite: "share of NaN or Inf" };
const LOWEST_MAGNITUDE = -44;

const keyOf = ([name, kind]) => JSON.stringify([name, kind]);
const shown = (name) => name || "(model)";
const plain = (text) => text.replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);
const power = (exponent) => (10 ** exponent).toPrecision(3);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function unpack(text, Type) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Type(await new Response(stream).arrayBuffer());
}

const seriesOf = (run, name, index) => Array.from(run.series[name].subarray(index * run.steps.length, (index + 1) * run.steps.length));

function logColourBar(title, low, high) {
  const stride = Math.max(1, Math.ceil((high - low) / 6));
  const tickvals = [];
  for (let tick = Math.ceil(low); tick <= high; tick += stride) tickvals.push(tick);
  if (tickvals.length < 2) tickvals.push(low, high);
  const ticktext = tickvals.map((tick) => (Number.isInteger(tick) ? `1e${tick}` : power(tick)));
  return { title: { text: title, side: "right" }, thickness: 12, tickvals, ticktext };
}

function drawFindings(run) {
  const span = `${run.sites.length} sites, steps ${run.steps[0]} to ${run.lastSteps.at(-1)}, ${run.mode} mode`;
  const box = element("div", {}, element("h3", {}, `${run.label} `, element("span", { className: "note" }, span)));
  for (const finding of run.findings) {
    const key = keyOf([finding.name, finding.kind]);
    const card = element("a", { className: `finding ${finding.severity}` }, element("b", {}, `${finding.severity}: ${finding.code}`), finding.message);
    if (run.index.has(key)) Object.assign(card, { href: "#layer", onclick: () => openSite(key, finding.step) });
    box.append(card);
  }
  if (!run.findings.length) box.append(element("p", {}, "No findings."));
  byId("findings").append(box);
}

async function drawOverview() {
  const [kind, statistic] = [byId("kind").value, byId("statistic").value];
  const logarithmic = statistic !== "zeros";
  const rowsOf = (run) => run.sites.flatMap((site, index) => (site[1] === kind ? [index] : []));
  const values = runs.map((run) => rowsOf(run).map((index) => seriesOf(run, statistic, index)));
  let [low, high] = logarithmic ? [Infinity, -Infinity] : [0, 1]; // shared, so that runs compare
  for (const value of logarithmic ? values.flat(2) : []) {
    if (value > 0 && value < Infinity) [low, high] = [Math.min(low, Math.log10(value)), Math.max(high, Math.log10(value))];
  }
  if (!(low < high)) [low, high] = Number.isFinite(low) ? [low - 1, low + 1] : [-1, 1];

  for (const [number, run] of runs.entries()) {
    const rows = rowsOf(run);
    const names = rows.map((index) => plain(shown(run.sites[index][0])));
    const broken = rows.map((index) => seriesOf(run, "nonfinite", index));
    const common = { type: "heatmap", x: run.steps, y: rows.map((_, row) => row), hoverongaps: false };
    const text = values[number].map((row, y) => row.map((value, x) => `${names[y]}: ${value.toPrecision(3)}${broken[y][x] > 0 ? ", with NaN or Inf" : ""}`));
    const hover = { text, hovertemplate: "%{text}<br>step %{x}<extra></extra>" };
    const marks = (grid, test, colour) => ({ ...common, ...hover, showscale: false, colorscale: [[0, colour], [1, colour]], z: grid.map((row) => row.map((value) => (test(value) ? 1 : null))) });
    const z = values[number].map((row) => row.map((value) => (logarithmic ? (value > 0 ? Math.log10(value) : null) : value)));
    const colorbar = logarithmic ? logColourBar(CURVES[statistic], low, high) : { title: { text: CURVES.zeros, side: "right" }, thickness: 12 };
    const traces = [
      { ...common, ...hover, z, zmin: low, zmax: high, colorscale: "Viridis", colorbar },
      marks(values[number], (value) => logarithmic && value === 0, "black"),
      marks(broken, (value) => value > 0, "#d62728"),
    ].filter((trace, index) => !index || trace.z.some((row) => row.includes(1)));
    const tickvals = common.y.filter((row) => row % Math.ceil(rows.length / 30) === 0);
    await Plotly.react(run.overview, traces, {
      title: { text: plain(run.label), font: { size: 13 } },
      height: Math.min(130 + 22 * rows.length, 640),
      margin: { t: 30, b: 40, r: 10 },
      xaxis: { title: { text: "step" }, showgrid: false, zeroline: false },
      yaxis: { range: [rows.length - 0.5, -0.5], tickmode: "array", tickvals, ticktext: tickvals.map((row) => names[row]), automargin: true, showgrid: false, zeroline: false },
    }, CONFIG);
    run.overview.removeAllListeners("plotly_click");
    run.overview.on("plotly_click", ({ points: [point] }) => {
      openSite(keyOf(run.sites[rows[point.y]]), point.x);
      byId("layer").scrollIntoView();
    });
  }
}

function drawCurves(key, step) {
  const traces = [];
  const layout = { grid: { rows: 2, columns: 3, pattern: "independent", ygap: 0.3 }, height: 460, margin: { t: 30, b: 60, l: 60, r: 10 }, legend: { orientation: "h", y: 1.12 }, hovermode: "x", shapes: [] };
  for (const [panel, [name, title]] of Object.entries(CURVES).entries()) {
    const suffix = panel ? panel + 1 : "";
    const drawn = [];
    for (const [number, run] of runs.entries()) {
      if (!run.index.has(key)) continue;
      const y = seriesOf(run, name, run.index.get(key));
      const isThinned = run.steps.some((first, entry) => first < run.lastSteps[entry]);
      drawn.push(...y.filter(Number.isFinite));
      traces.push({
        x: run.steps, y, xaxis: `x${suffix}`, yaxis: `y${suffix}`, name: plain(run.label), legendgroup: `${number}`, showlegend: !panel,
        mode: "lines+markers", marker: { size: 3 }, line: { color: COLOURS[number], width: 1.3 }, customdata: run.lastSteps,
        hovertemplate: `%{y:.4g}${isThinned ? `, ${name === "rms" ? "the peak " : ""}up to step %{customdata}` : ""}<extra></extra>`,
      });
    }
    const isShare = name === "zeros" || name === "nonfinite";
    const isWide = !isShare && Math.min(...drawn) > 0 && Math.max(...drawn) > 100 * Math.min(...drawn);
    layout[`xaxis${suffix}`] = { title: { text: panel > 2 ? "step" : "" }, matches: panel ? "x" : undefined };
    layout[`yaxis${suffix}`] = { title: { text: title, standoff: 4 }, type: isWide ? "log" : "linear", exponentformat: "e", range: isShare ? [-0.05, 1.05] : undefined };
    if (step !== undefined) {
      layout.shapes.push({ type: "line", x0: step, x1: step, y0: 0, y1: 1, xref: `x${suffix}`, yref: `y${suffix} domain`, line: { color: "#d62728", width: 1, dash: "dot" } });
    }
  }
  return Plotly.react("curves", traces, layout, CONFIG);
}

function drawHistogram(run, key) {
  const index = run.index.get(key);
  if (index === undefined) return Plotly.purge(run.histogram);
  const needsMagnitudes = runs.some((any) => any.sites[any.index.get(key)]?.[3]); // one scale for both
  const scale = byId("scale").value === "auto" ? (needsMagnitudes ? "magnitudes" : "hist") : byId("scale").value;
  const edges = scale === "hist" ? run.edges : Array.from({ length: 65 }, (_, slot) => 2 ** (slot + LOWEST_MAGNITUDE));
  const [bins, entries] = [edges.length - 1, run.histogramSteps.length];
  const z = Array.from({ length: bins }, (_, bin) => run.histogramSteps.map((_, entry) => {
    const level = run[scale][(index * entries + entry) * bins + bin];
    return level ? (-5 * (255 - level)) / 254 : null;
  }));
  const used = z.flatMap((row, bin) => (row.some((value) => value !== null) ? [bin] : []));
  const [first, last] = [Math.max((used[0] ?? 0) - 1, 0), Math.min((used.at(-1) ?? bins) + 2, bins)];
  const rows = z.slice(first, last);
  const trace = {
    type: "heatmap", x: run.histogramSteps, y: edges.slice(first, last + 1), z: rows, zmin: -5, zmax: 0, colorscale: "Viridis", hoverongaps: false,
    text: rows.map((row) => row.map((value) => (value === null ? "" : (10 ** value).toPrecision(2)))),
    hovertemplate: "share %{text} near %{y:.3g}<br>step %{x}<extra></extra>", colorbar: logColourBar("share of the values", -5, 0),
  };
  return Plotly.react(run.histogram, [trace], {
    title: { text: plain(run.label), font: { size: 13 } }, height: 300, margin: { t: 30, b: 40, l: 60, r: 10 }, plot_bgcolor: "#f0f0f0",
    xaxis: { title: { text: "step" }, showgrid: false, zeroline: false },
    yaxis: { title: { text: scale === "hist" ? "value" : "|value|" }, type: scale === "hist" ? "linear" : "log", exponentformat: "e", showgrid: false, zeroline: false },
  }, CONFIG);
}

let opened;

function openSite(key, step) {
  const [name, kind, type] = sites.get(key);
  opened = [key, step];
  byId("sites").value = key;
  byId("title").textContent = `${shown(name)}${type ? ` (${type})` : ""}: ${kind}`;
  return Promise.all([drawCurves(key, step), ...runs.map((run) => drawHistogram(run, key))]);
}

function listSites() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const matching = [...sites].filter(([, site]) => words.every((word) => site.slice(0, 3).join(" ").toLowerCase().includes(word)));
  byId("sites").replaceChildren(...matching.map(([key, [name, kind]]) => new Option(`${shown(name)} · ${kind}`, key)));
}

const sites = new Map(runs.flatMap((run) => run.sites.map((site) => [keyOf(site), site])));
for (const run of runs) {
  run.index = new Map(run.sites.map((site, index) => [keyOf(site), index]));
  drawFindings(run);
  for (const name in run.series) run.series[name] = await unpack(run.series[name], Float32Array);
  for (const name of ["hist", "magnitudes"]) run[name] = await unpack(run[name], Uint8Array);
  byId("overview").append((run.overview = element("div", {})));
  byId("histograms").append((run.histogram = element("div", {})));
}
const kinds = new Set([...sites.values()].map((site) => site[1]));
byId("kind").append(...[...kinds].map((kind) => new Option(kind, kind, false, kind === "activation")));
byId("kind").onchange = byId("statistic").onchange = drawOverview;
byId("search").oninput = listSites;
byId("sites").onchange = () => openSite(byId("sites").value);
byId("scale").onchange = () => openSite(...opened);
listSites();
await drawOverview();
const lead = runs[0].findings.find((finding) => sites.has(keyOf([finding.name, finding.kind])));
await (lead ? openSite(keyOf([lead.name, lead.kind]), lead.step) : openSite(sites.keys().next().value));
document.body.dataset.ready = "yes";
