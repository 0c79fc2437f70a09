// Unpacks what data.py and verdict.py made, and finds sites in it.
const keyOf = ({ kind, name }) => `${kind}:${name}`;

/** The verdict, findings, runs and ranks. `sites` has the sites of all runs, from input to output. */
let report;

async function inflate(text) {
  const bytes = Uint8Array.fromBase64?.(text) ?? Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// A ratio's byte counts eighths of a doubling. The lowest is no ratio, and the highest is a fault.
const RATIOS = counting(256).map((byte) => ({ 127: Infinity, 128: NaN, 129: 0 })[byte] ?? 2 ** (((byte << 24) >> 24) / 8));

const DECODERS = {
  u8: (bytes) => bytes,
  ratio: (bytes) => new Float32Array(bytes).map((byte) => RATIOS[byte]),
  f24(bytes) {
    const count = bytes.length / 3;
    const words = new Uint32Array(count);
    for (let at = 0; at < count; at++) words[at] = (bytes[at] << 8) | (bytes[count + at] << 16) | (bytes[2 * count + at] << 24);
    return new Float32Array(words.buffer);
  },
};

function unpack(holder) {
  const parts = Object.entries(holder).filter(([, value]) => value && typeof value === "object");
  return Promise.all(parts.map(async ([key, value]) => {
    if (value.packed) holder[key] = DECODERS[value.packed](await inflate(value.bytes));
    else await unpack(value);
  }));
}

async function adopt(content) {
  await unpack([content.runs, content.ranks]);
  const sites = new Map();
  for (const [index, run] of content.runs.entries()) {
    Object.assign(run, { label: content.about[index].label, colour: RUN_COLOURS[index], columns: new Map() });
    Object.assign(run.series, run.ratios);
    for (const [column, site] of run.sites.entries()) run.columns.set((site.key = keyOf(site)), column);
    for (const site of [...run.sites].sort((a, b) => a.position - b.position)) {
      if (!sites.has(site.key)) sites.set(site.key, site);
    }
  }
  const first = Math.min(...content.runs.map((run) => run.windows.first[0]));
  const last = Math.max(...content.runs.map((run) => run.windows.last.at(-1)));
  const kinds = [...new Set(content.runs.flatMap((run) => run.sites.map((site) => site.kind)))];
  report = { ...content, sites, kinds, span: [first, last], edition: (report?.edition ?? 0) + 1 };
}

function seriesOf(run, statistic, key) {
  const [column, entries] = [run.columns.get(key), run.windows.first.length];
  return column === undefined ? null : run.series[statistic].subarray(column * entries, (column + 1) * entries);
}

const runsWith = (key) => report.runs.filter((run) => run.columns.has(key));
const labelled = (run, text) => (report.runs.length > 1 ? `${run.label}: ${text}` : text);

/** Each word must occur in the name or the type, be the kind, or be a glob that matches the name. */
function matcher(query) {
  const tests = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
    const glob = globPattern(word);
    return ({ name, type, kind }) => `${shown(name)} ${type}`.toLowerCase().includes(word) || kind === word || glob.test(name);
  });
  return (site) => tests.every((test) => test(site));
}

function globPattern(glob) {
  const source = glob.replace(/\[(!?)([\w-]+)\]|\*+|\W/g, (found, not, set) => {
    if (set) return `[${not && "^"}${set}]`;
    return found[0] === "*" ? ".*" : found === "?" ? "." : `\\${found}`;
  });
  try {
    return new RegExp(`^${source}$`, "is");
  } catch {
    return /(?!)/; // a range such as [9-1] matches nothing
  }
}

/** Lists of sites by role, each by depth. Those outside the blocks come last. */
function byRole(sites) {
  const roles = new Map();
  const inside = sites.filter((site) => site.depth !== null);
  for (const site of inside) roles.set(site.role, []);
  for (const site of inside.sort((a, b) => a.depth - b.depth)) roles.get(site.role).push(site);
  const outside = sites.filter((site) => site.depth === null);
  return [...roles, ...(outside.length ? [["outside the blocks", outside]] : [])];
}
