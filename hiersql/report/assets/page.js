// Renders each plot at its container's width, when it becomes visible and whenever that width changes.
const { config, specs } = JSON.parse(document.getElementById("charts").textContent);
const views = new Map();

async function renderPlot(container, spec, width) {
  const previous = views.get(container);
  if (!width || previous?.width === width) return;
  const autosize = { type: "fit-x", contains: "padding" };
  const legend = { ...config.legend, columns: width < 440 ? 2 : config.legend.columns };
  const rendering = (async () => {
    (await previous?.rendering)?.finalize();
    const sizedSpec = { ...spec, width, autosize, config: { ...config, legend } };
    return vegaEmbed(container, sizedSpec, { renderer: "svg", actions: false });
  })();
  views.set(container, { width, rendering });
  await rendering;
  container.dataset.drawn = "true";
}

document.querySelectorAll(".plot").forEach((container, index) => {
  new ResizeObserver(() => renderPlot(container, specs[index], container.clientWidth)).observe(container);
  container.closest(".panel").querySelector("button").addEventListener("click", async () => {
    const { view } = await views.get(container).rendering;
    const link = document.createElement("a");
    link.href = await view.toImageURL("svg");
    link.download = `${container.closest("figure").id}.svg`;
    link.click();
  });
});
