// What the reader has chosen. The address holds it, so that reloading, copying and going Back all work.
let choices = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** The choices, with a default for each that is missing or no longer makes sense. */
let view;

const findingId = ({ run, code, kind, name, step }) => `${run ?? "both"}:${code}:${step}:${kind}:${name}`;

/** A null removes a choice. One that `amends` the last, as typing does, adds no page to go Back to. */
function choose(changes, amends = false) {
  const before = String(new URLSearchParams(choices));
  choices = Object.fromEntries(Object.entries({ ...choices, ...changes }).filter(([, value]) => value != null));
  const address = String(new URLSearchParams(choices));
  // A report inside a notebook has no address of its own.
  if (address !== before && location.protocol !== "about:") history[amends ? "replaceState" : "pushState"](null, "", `#${address}`);
  dispatchEvent(new Event("chosen"));
}

addEventListener("popstate", () => {
  choices = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  dispatchEvent(new Event("chosen"));
});

const NO_ZOOM = { steps: null, rows: null };

function chooseSite(key) {
  const isSameKind = report.sites.get(key).kind === view.kind;
  choose({ site: key, kind: null, ...(isSameKind ? {} : { rows: null, search: null }) });
}

function pairIn(text) {
  const found = /^(\d+)-(\d+)$/.exec(text ?? "");
  return found && +found[1] <= +found[2] ? [+found[1], +found[2]] : null;
}

function updateView() {
  const { findings, sites, kinds, runs } = report;
  const oneOf = (value, options) => (options.includes(value) ? value : options[0]);
  const search = choices.search ?? "";
  const isUntouched = !search && !choices.site && !choices.kind;
  const lead = isUntouched ? findings.find((one) => one.severity !== "info") : undefined;
  const finding = findings.find((one) => findingId(one) === choices.finding) ?? lead;
  const matches = [...sites.values()].filter(matcher(search));
  const wanted = sites.get(choices.site) ?? (search || !finding ? undefined : sites.get(keyOf(finding)));
  const usable = kinds.filter((kind) => matches.some((site) => site.kind === kind));
  const kind = wanted?.kind ?? oneOf(choices.kind, [...usable.filter((one) => one === "activation"), ...usable, ...(usable.length ? [] : kinds)]);
  const listed = matches.filter((site) => site.kind === kind);
  const hasRoles = runs.some((run) => run.hasRoles);
  const colours = ["rms", "past", "peers", "mean", "std", "absmax", "zeros", ...(kind === "update" ? ["ratio"] : [])];
  view = {
    search,
    finding,
    kind,
    listed,
    hasRoles,
    colours,
    site: wanted ?? (listed.length === 1 ? listed[0] : undefined),
    steps: pairIn(choices.steps) ?? report.span,
    rows: pairIn(choices.rows),
    colour: oneOf(choices.colour, [hasRoles ? "past" : "rms", ...colours]),
    group: oneOf(choices.group, hasRoles ? ["role", "none"] : ["none"]),
    scale: oneOf(choices.scale, ["auto", "values", "magnitudes"]),
  };
}

/** The entries of some windows that touch the chosen steps. */
function entriesInView({ first, last }) {
  return counting(first.length).filter((entry) => last[entry] >= view.steps[0] && first[entry] <= view.steps[1]);
}

function zoomTo(first, last, more = {}) {
  const [from, to] = [Math.max(Math.round(first), report.span[0]), Math.min(Math.round(last), report.span[1])];
  const isWhole = from === report.span[0] && to === report.span[1];
  choose({ steps: isWhole || from > to ? null : `${from}-${to}`, ...more });
}
