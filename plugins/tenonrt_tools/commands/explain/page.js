// The node list, the search, and the details panel. This file is appended to graph.js, and uses its definitions.

let selection = { nodeIndex: null, kernelIndices: [] };

const createParagraph = (text, className = "") => createHtml("p", { class: className }, text);
const createSection = (title, elements) => (elements.length ? [createHtml("h3", {}, title), ...elements] : []);
const createSearchButton = (query, text) => createHtml("button", { "data-query": query }, text);
const formatOperators = operators => operators.replaceAll("+", " + ");
const placementVerb = report.run_error ? "assigned to" : "ran on";
const getQuery = () => getElement("search").value.toLowerCase();

function createNodeLink(nodeIndex) {
  const node = nodes[nodeIndex];
  return createHtml("button", { "data-node": nodeIndex }, `${node.op_type} ${node.name}`);
}

function formatTimeAndPercentage(seconds) {
  return `${formatDuration(seconds)} (${((100 * seconds) / report.run_seconds).toFixed(1)}%)`;
}

function describeOutcome(node) {
  const providerNames = node.providers.map(toShortName).join(" and ");
  switch (node.outcome) {
    case "ran":
      return `Ran on ${providerNames}${node.kernels.length ? "" : ", without a kernel"}.`;
    case "assigned":
      return `Assigned to ${providerNames}.`;
    case "merged":
      return `Merged by ${node.removed_by} into ${node.runs_as}, and ${placementVerb} ${providerNames}.`;
    case "removed":
      return `Removed by ${node.removed_by}.`;
    default:
      return "Not run on these inputs.";
  }
}

function describeRejection(rejection) {
  return `${toShortName(rejection.provider)} does not support ${rejection.node}: ${rejection.reason}.`;
}

const searchTexts = nodes.map(node => {
  const kernelNames = node.kernels.map(kernelIndex => kernels[kernelIndex].kernel);
  const rejections = node.rejections.map(describeRejection);
  return [node.name, node.op_type, ...node.outputs, describeOutcome(node), ...rejections, ...kernelNames]
    .join("\n")
    .toLowerCase();
});

const listRows = nodes.map((node, nodeIndex) => {
  const seconds = nodeSeconds[nodeIndex];
  return createHtml(
    "button",
    { class: getProviderClass(node.providers[0]), "data-node": nodeIndex, title: node.name },
    createHtml("span", {}, node.op_type),
    createHtml("span", { class: "muted" }, seconds ? formatDuration(seconds) : node.outcome),
    createHtml("span", { class: "name" }, node.name),
  );
});

function formatKernelStatistics(kernel) {
  const formatRate = (amount, unit) => `${(amount / kernel.seconds / 1e9).toFixed(1)} ${unit}`;
  const statistics = [formatTimeAndPercentage(kernel.seconds)];
  if (kernel.calls > 1) statistics.push(`${kernel.calls} calls`);
  if (kernel.multiply_adds) statistics.push(formatRate(2 * kernel.multiply_adds, "GFLOP/s"));
  if (kernel.bytes) statistics.push(formatRate(kernel.bytes, "GB/s"));
  return statistics.join(", ");
}

function createKernelDetails(kernelIndex) {
  const kernel = kernels[kernelIndex];
  const elements = [
    createParagraph(`${kernel.kernel}: ${formatOperators(kernel.operators)}`),
    createParagraph(formatKernelStatistics(kernel), "muted"),
    ...kernel.nodes.filter(isRepresentative).map(createNodeLink),
  ];
  const mergedIndices = kernel.nodes.filter(nodeIndex => !isRepresentative(nodeIndex));
  if (mergedIndices.length) {
    const summary = createHtml("summary", {}, `${mergedIndices.length} merged by passes`);
    elements.push(createHtml("details", {}, summary, ...mergedIndices.map(createNodeLink)));
  }
  return createSection(`${kernel.fused ? "Fused kernel" : "Kernel"} ${kernelIndex}`, elements);
}

function createNodeDetails(nodeIndex) {
  const node = nodes[nodeIndex];
  const consumers = [...nodes.keys()].filter(index => nodes[index].producers.includes(nodeIndex));
  return [
    createHtml("h2", {}, node.op_type),
    createParagraph(node.name, "muted"),
    createParagraph(describeOutcome(node)),
    ...createSection("Unsupported", node.rejections.map(rejection => createParagraph(describeRejection(rejection)))),
    ...node.kernels.flatMap(createKernelDetails),
    ...createSection("Parent", node.parent === null ? [] : [createNodeLink(node.parent)]),
    ...createSection("Producers", node.producers.map(createNodeLink)),
    ...createSection("Consumers", consumers.map(createNodeLink)),
    ...createSection("Inputs", node.inputs.map(name => createParagraph(name))),
    ...createSection("Outputs", node.outputs.map(name => createParagraph(name))),
  ];
}

// Takes [key, amount] pairs, and returns [key, sum] pairs in descending order of the sum.
function sumByKey(pairs) {
  const sums = new Map();
  for (const [key, amount] of pairs) sums.set(key, (sums.get(key) ?? 0) + amount);
  return [...sums].sort((a, b) => b[1] - a[1]);
}

function createCountButtons(queries) {
  const counts = sumByKey(queries.map(query => [query, 1]));
  return counts.map(([query, count]) => createSearchButton(query, `${count} × ${query}`));
}

function createOverview() {
  const placements = nodes.flatMap(node => node.providers.map(provider => `${placementVerb} ${toShortName(provider)}`));
  const reasons = nodes.flatMap(node => [...new Set(node.rejections.map(rejection => rejection.reason))]);
  const passNames = nodes.flatMap(node => node.removed_by ?? []);
  const operatorTimes = sumByKey(kernels.map(kernel => [kernel.operators, kernel.seconds]))
    .slice(0, 10)
    .map(([operators, seconds]) => `${formatTimeAndPercentage(seconds)} ${formatOperators(operators)}`);
  return [
    createHtml("h2", {}, "Overview"),
    createParagraph("Select a node or a kernel; Escape returns here. Thick edges are inside one kernel.", "muted"),
    ...createSection("Inputs", Object.entries(report.inputs).map(([name, type]) => createParagraph(`${name} ${type}`))),
    ...createSection("Providers", createCountButtons(placements)),
    ...createSection("Unsupported", createCountButtons(reasons)),
    ...createSection("Removed or merged by", createCountButtons(passNames)),
    ...createSection("Time", operatorTimes.map(text => createParagraph(text))),
  ];
}

function createSelectionDetails() {
  if (selection.nodeIndex !== null) return createNodeDetails(selection.nodeIndex);
  if (selection.kernelIndices.length) return selection.kernelIndices.flatMap(createKernelDetails);
  return createOverview();
}

function updateHighlights() {
  const query = getQuery();
  const kernelNodes = new Set(selection.kernelIndices.flatMap(kernelIndex => kernels[kernelIndex].nodes));
  for (const element of document.querySelectorAll(".node, #list button")) {
    const nodeIndex = Number(element.dataset.node);
    element.classList.toggle("selected", nodeIndex === selection.nodeIndex);
    element.classList.toggle("same-kernel", kernelNodes.has(nodeIndex));
    element.classList.toggle("match", query !== "" && searchTexts[nodeIndex].includes(query));
  }
  for (const edge of document.querySelectorAll(".edge")) {
    const endpoints = [Number(edge.dataset.producer), Number(edge.dataset.consumer)];
    edge.classList.toggle("selected", endpoints.includes(selection.nodeIndex));
  }
  for (const span of document.querySelectorAll(".span")) {
    span.classList.toggle("selected", selection.kernelIndices.includes(Number(span.dataset.kernel)));
  }
}

function scrollToElement(selector, alignment) {
  document.querySelector(selector)?.scrollIntoView({ block: alignment, inline: alignment });
}

function setSelection(nodeIndex, kernelIndices = nodes[nodeIndex]?.kernels ?? []) {
  selection = { nodeIndex, kernelIndices };
  if (nodeIndex !== null && !getLayout()[nodeIndex]) {
    getElement("show-removed").checked = true;
    drawGraph();
  }
  setChildren(getElement("details"), createSelectionDetails());
  updateHighlights();
}

function updateSearchResults() {
  const query = getQuery();
  const matches = [...nodes.keys()].filter(nodeIndex => searchTexts[nodeIndex].includes(query));
  if (getElement("order").value === "time") matches.sort((a, b) => nodeSeconds[b] - nodeSeconds[a]);
  setChildren(getElement("list"), matches.map(nodeIndex => listRows[nodeIndex]));
  getElement("count").textContent = `${matches.length} of ${nodes.length} nodes`;
  updateHighlights();
}

function handleClick(event) {
  const target = event.target.closest("[data-node], [data-kernel], [data-query]");
  if (!target) return;
  const { node, kernel, query } = target.dataset;
  if (query !== undefined) {
    getElement("search").value = query;
    updateSearchResults();
  } else if (node !== undefined) {
    const isInGraph = target.closest("#graph") !== null;
    setSelection(Number(node));
    if (!isInGraph) scrollToElement(".node.selected", "center");
    scrollToElement(".span.selected", "nearest");
  } else {
    setSelection(null, [Number(kernel)]);
    scrollToElement(".node.same-kernel", "center");
  }
}

function handleKeyDown(event) {
  if (event.key === "Escape") setSelection(null);
  if (event.key === "Enter" && event.target === getElement("search")) {
    const nextMatch = document.querySelector("#list .selected + button") ?? getElement("list").firstChild;
    nextMatch?.click();
    scrollToElement("#list .selected", "nearest");
  }
}

function addEventListeners() {
  document.addEventListener("click", handleClick);
  document.addEventListener("keydown", handleKeyDown);
  getElement("search").addEventListener("input", updateSearchResults);
  getElement("order").addEventListener("input", updateSearchResults);
  getElement("graph-zoom").addEventListener("input", zoomGraph);
  getElement("timeline-zoom").addEventListener("input", () => {
    drawTimeline();
    updateHighlights();
    scrollToElement(".span.selected", "center");
  });
  getElement("show-removed").addEventListener("input", () => {
    drawGraph();
    updateHighlights();
    scrollToElement(".node.selected", "center");
  });
}

function drawHeader() {
  document.title = report.model;
  getElement("model").textContent = report.model;
  const runTime = formatDuration(report.run_seconds);
  let summary = `${nodes.length} nodes ran as ${kernels.length} kernels in ${runTime}, with profiling on.`;
  if (report.timeline.length > MAX_SPAN_COUNT) summary += ` The timeline has the first ${MAX_SPAN_COUNT} calls.`;
  if (report.run_error) summary = `${nodes.length} nodes were loaded. No run was profiled: ${report.run_error}`;
  getElement("summary").textContent = summary;
  const legend = providers.map(name => createHtml("span", { class: getProviderClass(name) }, toShortName(name)));
  setChildren(getElement("legend"), legend);
}

addEventListeners();
drawHeader();
drawGraph();
if (report.run_error) getElement("time").hidden = true;
else drawTimeline();
updateSearchResults();
setSelection(null);
