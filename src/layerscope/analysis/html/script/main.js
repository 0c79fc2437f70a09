// The controls, the first drawing, and for a served run the updates.
const LEAST_PAUSE = 2000; // milliseconds between two looks at a live run

function setOptions(id, options, value) {
  const [select, shows] = [byId(id), JSON.stringify(options)];
  if (select.shows !== shows) select.replaceChildren(...options.map(([key, text]) => new Option(text, key)));
  Object.assign(select, { shows, value });
}

function showControls() {
  const { kind, listed, site, steps } = view;
  setOptions("kind", report.kinds.map((one) => [one, spoken(one)]), kind);
  const sites = site && !listed.includes(site) ? [site, ...listed] : listed;
  setOptions("sites", [["", `all ${listed.length} sites`], ...sites.map((one) => [one.key, shown(one.name)])], site?.key ?? "");
  setOptions("colour", view.colours.map((one) => [one, MEANINGS[one]]), view.colour);
  byId("group").parentNode.hidden = !view.hasRoles;
  for (const name of ["search", "group", "scale"]) if (byId(name).value !== view[name]) byId(name).value = view[name];
  for (const [index, input] of [byId("first"), byId("last")].entries()) {
    if (!input.isBeingEdited) input.value = steps[index];
  }
}

function show() {
  if (!report) return;
  updateView();
  hideTip();
  showControls();
  markOpenFinding();
  showScalars();
  showEvidence();
  showOverview();
  showRoles();
  showRanks();
  drawWaiting();
}

async function showContent(content) {
  await Promise.all([adopt(content), plotlyLoaded]);
  document.body.dataset.loaded = "yes";
  showFindings();
  show();
}

/** It asks again after a pause that grows with the server's work, or at once when the steps change. */
async function follow() {
  for (let version = ""; ; ) {
    const [began, steps] = [performance.now(), choices.steps];
    const [first, last] = pairIn(steps) ?? ["", ""];
    try {
      const content = await (await fetch(`data?${new URLSearchParams({ first, last, version })}`)).json();
      if (content.version) await showContent(content);
      version = content.version ?? version;
      byId("status").textContent = `· ${content.problem ?? `live, up to step ${report.span[1]}`}`;
      if (!report) byId("verdict").textContent = "Waiting for the run's first steps…";
    } catch {
      byId("status").textContent = "· the server does not answer, so this page is no longer live";
    }
    const due = performance.now() + Math.max(LEAST_PAUSE, 3 * (performance.now() - began));
    while (performance.now() < due && choices.steps === steps) await new Promise((resume) => setTimeout(resume, 50));
  }
}

byId("search").oninput = ({ target }) => {
  choose({ search: target.value || null, kind: view.kind, site: null, finding: null, rows: null }, "search" in choices);
};
byId("kind").onchange = ({ target }) => {
  const twin = view.site && report.sites.get(keyOf({ name: view.site.name, kind: target.value }));
  const isFound = [...report.sites.values()].filter(matcher(view.search)).some((site) => site.kind === target.value);
  choose({ kind: target.value, site: twin?.key, finding: null, rows: null, search: isFound ? choices.search : null });
};
byId("sites").onchange = ({ target }) => (target.value ? chooseSite(target.value) : choose({ site: null, finding: null, kind: view.kind }));
byId("colour").onchange = ({ target }) => choose({ colour: target.value });
byId("scale").onchange = ({ target }) => choose({ scale: target.value });
byId("group").onchange = ({ target }) => choose({ group: target.value, rows: null });
byId("whole").onclick = () => choose(NO_ZOOM);
for (const input of [byId("first"), byId("last")]) {
  input.oninput = () => (input.isBeingEdited = true);
  input.onchange = () => {
    input.isBeingEdited = false;
    const [first, last] = [Number(byId("first").value || report.span[0]), Number(byId("last").value || report.span[1])];
    zoomTo(first, last < first ? report.span[1] : last);
  };
}
addEventListener("chosen", show);
addEventListener("resize", show);

const plotlyLoaded = inflate(byId("plotly").textContent).then((source) => {
  document.head.append(element("script", { textContent: new TextDecoder().decode(source) }));
});
const content = JSON.parse(byId("content").textContent);
await (content ? showContent(content) : follow());
