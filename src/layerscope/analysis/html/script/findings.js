// The verdict, the findings beside the charts, and what the runs were.
const faultsOf = (run) => report.findings.filter((one) => one.severity !== "info" && [null, report.runs.indexOf(run)].includes(one.run));
const faultSteps = () => [...new Set(report.runs.flatMap(faultsOf).map((one) => one.step))];

function showFindings() {
  const { verdict, findings, about, runs } = report;
  Object.assign(byId("verdict"), { textContent: verdict.text, className: verdict.severity });
  const parts = [];
  if (runs.length > 1) parts.push(element("h2", {}, "Comparison"), ...cards(findings.filter((one) => one.run === null), "No difference was found.", "both"));
  for (const [index, { label, heading, incidents }] of about.entries()) {
    const title = element("h2", {}, label);
    if (runs.length > 1) title.style.borderBottom = `3px solid ${runs[index].colour}`;
    parts.push(title, element("p", { className: "note" }, heading));
    parts.push(...cards(findings.filter((one) => one.run === index), "All clear: no warning and no error.", index));
    if (incidents.length) parts.push(folded(`incidents ${index}`, `Incidents (${incidents.length})`, true, ...incidents.map(incidentCard)));
  }
  replaceKeepingPlace(byId("findings"), parts);
  replaceKeepingPlace(byId("about"), about.map(({ label, facts }, index) => {
    const rows = facts.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
    return folded(`about ${index}`, label, false, element("dl", {}, ...rows));
  }));
}

/** A live page must not close what the reader has opened, or take the focus away. */
function replaceKeepingPlace(holder, parts) {
  const named = () => [...holder.querySelectorAll("[data-part]")];
  const wasOpen = new Map(named().map((one) => [one.dataset.part, one.open]));
  const focused = holder.contains(document.activeElement) && document.activeElement.closest("[data-part]")?.dataset.part;
  const { scrollTop } = holder;
  holder.replaceChildren(...parts);
  for (const one of named()) {
    one.open = wasOpen.get(one.dataset.part) ?? one.open;
    if (one.dataset.part === focused) one.firstChild.focus({ preventScroll: true });
  }
  holder.scrollTop = scrollTop;
}

function folded(part, summary, open, ...children) {
  const made = element("details", { open }, element("summary", {}, summary), ...children);
  made.dataset.part = part;
  return made;
}

function cards(findings, allClear, owner) {
  const faults = findings.filter((one) => one.severity !== "info").map(card);
  const notes = findings.filter((one) => one.severity === "info").map(card);
  return [
    ...(faults.length ? faults : [element("p", {}, allClear)]),
    ...(notes.length ? [folded(`notes ${owner}`, `Notes, which are no faults (${notes.length})`, false, ...notes)] : []),
  ];
}

function card(finding) {
  const id = findingId(finding);
  const open = (site) => {
    const isOutOfView = finding.step < view.steps[0] || finding.step > view.steps[1];
    choose({ finding: id, site, kind: null, search: null, rows: null, ...(isOutOfView ? NO_ZOOM : {}) });
    if (finding.kind === "scalar") scrollTo(0, 0);
    else if (Math.abs(byId("layer").getBoundingClientRect().top - innerHeight / 4) > innerHeight / 4) showLayer();
  };
  const heading = element("b", {}, `${finding.severity === "info" ? "note" : finding.severity}: ${spoken(finding.code)}`);
  const made = element("div", { className: `finding ${finding.severity}` }, element("button", { onclick: () => open(null) }, heading, finding.message));
  made.dataset.part = id;
  if (finding.also.length) {
    const items = finding.also.map((name) => {
      const key = [finding.kind, ...report.kinds].map((kind) => keyOf({ name, kind })).find((one) => report.sites.has(one));
      return element("li", {}, element("button", { disabled: !key, onclick: () => open(key) }, shown(name)));
    });
    made.append(folded(`also ${id}`, `Also affected (${items.length})`, false, element("ul", {}, ...items)));
  }
  return made;
}

function incidentCard({ step, code, message, path }) {
  const how = element("code", {}, `layerscope.load_incident(${JSON.stringify(path)})`);
  return element("div", { className: "incident", title: message }, element("b", {}, `step ${step}: ${spoken(code)}`), how);
}

function markOpenFinding() {
  for (const one of document.querySelectorAll(".finding")) one.classList.toggle("open", Boolean(view.finding) && one.dataset.part === findingId(view.finding));
}
