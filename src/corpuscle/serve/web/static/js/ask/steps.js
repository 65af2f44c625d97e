// The agent's streamed steps. A sub-agent's steps are nested under the step that started it.

import { h } from "../dom.js";
import { formatLabel } from "../format.js";
import { createDocumentLink } from "../ui/path-controls.js";

function renderAction({ tool, arguments: { path, ...otherArguments }, outcome, because: reason }) {
  const argumentTexts = Object.values(otherArguments).map((value) =>
    typeof value === "string" ? value : JSON.stringify(value),
  );
  return h(
    ".action",
    h("code", tool),
    typeof path === "string" && (path.startsWith("/") && path !== "/" ? createDocumentLink(path) : h("span", path)),
    argumentTexts.length > 0 && h("span", argumentTexts.join(" · ")),
    h("span.muted", outcome, reason && ` (${reason})`),
  );
}

export function createStepList() {
  const element = h("ol.steps", { "aria-label": "Steps" });
  const itemsByStepNumber = new Map();
  const listsByAgent = new Map();

  function getSubAgentList({ parent, agent }) {
    const key = `${parent} ${agent}`;
    if (!listsByAgent.has(key)) {
      listsByAgent.set(key, h("ol.steps", { "aria-label": agent }));
      const container = h(".sub-agent", { "data-agent": agent }, h("h4", formatLabel(agent)), listsByAgent.get(key));
      const nextContainer = [...itemsByStepNumber.get(parent).children].find(
        (sibling) => sibling.dataset.agent > agent,
      );
      itemsByStepNumber.get(parent).insertBefore(container, nextContainer ?? null);
    }
    return listsByAgent.get(key);
  }

  function addStep(step) {
    if (itemsByStepNumber.has(step.number)) return; // the final answer repeats the streamed steps
    const summary = h("p", h("span.phase", formatLabel(step.phase)), step.reason);
    const item = h("li", summary, step.actions.map(renderAction));
    itemsByStepNumber.set(step.number, item);
    const list = step.parent ? getSubAgentList(step) : element;
    list.append(item);
  }
  return { element, addStep, getStepCount: () => itemsByStepNumber.size };
}
