"use strict";
// Draws the graph and the timeline. Strings from the model are inserted only as text nodes, never as markup.

const report = JSON.parse(document.getElementById("data").textContent);
const { nodes, kernels } = report;
const providers = [...new Set([...report.providers, ...nodes.flatMap(node => node.providers)])];

// Lengths are in pixels.
const NODE_WIDTH = 164;
const NODE_HEIGHT = 36;
const COLUMN_PITCH = 180;
const ROW_PITCH = 56;
const GRAPH_MARGIN = 70;
const TRACK_HEIGHT = 24;
const LONG_EDGE_ROW_COUNT = 20;
const PROVIDER_COLOR_COUNT = 4;
const MAX_SPAN_COUNT = 20000;

const getElement = id => document.getElementById(id);
const toShortName = provider => provider.replace("ExecutionProvider", "");
const getLayout = () => (getElement("show-removed").checked ? report.layouts.original : report.layouts.optimized);
const getCenter = vertex => [vertex.column * COLUMN_PITCH, vertex.row * ROW_PITCH];
const findMaximum = numbers => numbers.reduce((maximum, number) => Math.max(maximum, number), 0);
const truncateStart = (text, maxLength) => (text.length > maxLength ? "…" + text.slice(1 - maxLength) : text);

// Whether the node is drawn when removed nodes are hidden.
const isRepresentative = nodeIndex => report.layouts.optimized[nodeIndex] !== null;

const nodeSeconds = nodes.map((node, nodeIndex) => {
  if (!isRepresentative(nodeIndex)) return 0;
  return node.kernels.reduce((sum, kernelIndex) => sum + kernels[kernelIndex].seconds, 0);
});

function getProviderClass(provider) {
  return providers.includes(provider) ? `provider-${providers.indexOf(provider) % PROVIDER_COLOR_COUNT}` : "";
}

function formatDuration(seconds) {
  const formatQuantity = (value, unit) => `${Number(value.toPrecision(3))} ${unit}`;
  if (seconds >= 1) return formatQuantity(seconds, "s");
  if (seconds >= 1e-3) return formatQuantity(seconds * 1e3, "ms");
  return formatQuantity(seconds * 1e6, "µs");
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

// Appends one child at a time, because a large graph has more children than a call may have arguments.
function setChildren(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child);
}

function initializeElement(element, attributes, children) {
  setAttributes(element, attributes);
  element.append(...children);
  return element;
}

function createHtml(tag, attributes, ...children) {
  return initializeElement(document.createElement(tag), attributes, children);
}

function createSvg(tag, attributes, ...children) {
  return initializeElement(document.createElementNS(getElement("graph").namespaceURI, tag), attributes, children);
}

function createEdge(layout, producer, consumer) {
  const [x1, y1] = getCenter(layout[producer]);
  const [x2, y2] = getCenter(layout[consumer]);
  const top = y1 + NODE_HEIGHT / 2;
  const bottom = y2 - NODE_HEIGHT / 2;
  const rowCount = layout[consumer].row - layout[producer].row;
  // The offsets of the Bézier control points. An edge that skips rows curves outwards, around the nodes in between.
  const direction = x1 + x2 > 0 ? 1 : -1;
  const dx = rowCount > 1 ? direction * Math.min(120 + 6 * rowCount, 190) : 0;
  const dy = Math.min((bottom - top) / (dx ? 4 : 2), 60);
  const classes = ["edge"];
  if (nodes[producer].kernels.some(kernelIndex => nodes[consumer].kernels.includes(kernelIndex))) {
    classes.push("fused", getProviderClass(nodes[consumer].providers[0]));
  }
  if (rowCount > LONG_EDGE_ROW_COUNT) classes.push("long");
  return createSvg("path", {
    class: classes.join(" "),
    "data-producer": producer,
    "data-consumer": consumer,
    d: `M${x1} ${top}C${x1 + dx} ${top + dy} ${x2 + dx} ${bottom - dy} ${x2} ${bottom}`,
  });
}

function createNodeBox(vertex, nodeIndex, maxSeconds) {
  const node = nodes[nodeIndex];
  const [x, y] = getCenter(vertex);
  const timeBarWidth = (NODE_WIDTH * nodeSeconds[nodeIndex]) / maxSeconds;
  return createSvg(
    "g",
    {
      class: `node ${getProviderClass(node.providers[0])} ${["ran", "assigned"].includes(node.outcome) ? "" : "inactive"}`,
      "data-node": nodeIndex,
      transform: `translate(${x - NODE_WIDTH / 2} ${y - NODE_HEIGHT / 2})`,
    },
    createSvg("title", {}, node.name),
    createSvg("rect", { class: "box", width: NODE_WIDTH, height: NODE_HEIGHT, rx: 4 }),
    createSvg("rect", { class: "time-bar", width: timeBarWidth, height: NODE_HEIGHT, rx: 4 }),
    createSvg("text", { x: 7, y: 15 }, truncateStart(node.op_type, 21)),
    createSvg("text", { x: 7, y: 29, class: "muted" }, truncateStart(node.name, 24)),
  );
}

function drawGraph() {
  const layout = getLayout();
  const visibleIndices = [...layout.keys()].filter(index => layout[index]);
  const maxColumn = findMaximum(visibleIndices.map(index => layout[index].column));
  const maxRow = findMaximum(visibleIndices.map(index => layout[index].row));
  const maxSeconds = findMaximum(visibleIndices.map(index => nodeSeconds[index])) || 1;
  const halfWidth = maxColumn * COLUMN_PITCH + NODE_WIDTH / 2 + GRAPH_MARGIN;
  const height = maxRow * ROW_PITCH + GRAPH_MARGIN;
  const edges = visibleIndices.flatMap(index =>
    layout[index].producers.map(producer => createEdge(layout, producer, index)),
  );
  const boxes = visibleIndices.map(index => createNodeBox(layout[index], index, maxSeconds));
  getElement("graph").setAttribute("viewBox", `${-halfWidth} ${-GRAPH_MARGIN / 2} ${2 * halfWidth} ${height}`);
  setChildren(getElement("graph"), [...edges, ...boxes]);
  zoomGraph();
}

// Keeps the vertical center of the viewport in position, unless the viewport is scrolled to the top.
function zoomGraph() {
  const viewport = getElement("graph-view");
  const { width, height } = getElement("graph").viewBox.baseVal;
  const zoom = getElement("graph-zoom").value;
  const center = viewport.scrollTop + viewport.clientHeight / 2;
  const relativeCenter = viewport.scrollTop ? center / viewport.scrollHeight : 0;
  setAttributes(getElement("graph"), { width: width * zoom, height: height * zoom });
  viewport.scrollTo(
    (viewport.scrollWidth - viewport.clientWidth) / 2,
    relativeCenter * viewport.scrollHeight - viewport.clientHeight / 2,
  );
}

const toRunPercentage = seconds => `${(100 * seconds) / report.run_seconds}%`;

// Returns about eight tick times for each screen width, at an interval of 1, 2 or 5 times a power of ten.
function computeTicks(zoom) {
  const minInterval = report.run_seconds / 8 / zoom;
  const powerOfTen = 10 ** Math.floor(Math.log10(minInterval));
  const interval = powerOfTen * [1, 2, 5, 10].find(factor => powerOfTen * factor >= minInterval);
  return Array.from({ length: Math.ceil(report.run_seconds / interval) }, (_, index) => index * interval);
}

function createTick(seconds, height) {
  const x = toRunPercentage(seconds);
  return [
    createSvg("line", { x1: x, x2: x, y2: height }),
    createSvg("text", { x, dx: 3, y: 11, class: "muted" }, seconds ? formatDuration(seconds) : "0"),
  ];
}

function createSpan(span) {
  const kernel = kernels[span.kernel];
  return createSvg(
    "rect",
    {
      class: `span ${getProviderClass(kernel.provider)}`,
      "data-kernel": span.kernel,
      x: toRunPercentage(span.start),
      y: 15 + TRACK_HEIGHT * span.depth,
      width: toRunPercentage(span.seconds),
      height: TRACK_HEIGHT - 2,
    },
    createSvg("title", {}, `${kernel.kernel}: ${kernel.operators}, ${formatDuration(span.seconds)}`),
  );
}

function drawTimeline() {
  const spans = report.timeline.slice(0, MAX_SPAN_COUNT);
  const zoom = 2 ** getElement("timeline-zoom").value;
  const height = TRACK_HEIGHT * (findMaximum(spans.map(span => span.depth)) + 1) + 20;
  const ticks = computeTicks(zoom).flatMap(seconds => createTick(seconds, height));
  setAttributes(getElement("timeline"), { width: `${100 * zoom}%`, height });
  setChildren(getElement("timeline"), [...ticks, ...spans.map(createSpan)]);
}
