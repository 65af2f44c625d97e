// The Ask page: a conversation with the agent. After an answer is saved, the route contains its ID.

import { ApiError, postJson, streamEvents } from "../api.js";
import { renderAnswer } from "../ask/answer.js";
import { createStepList } from "../ask/steps.js";
import { h, setChildren } from "../dom.js";
import { formatCount } from "../format.js";
import { buildHash, getCurrentRoute, navigateTo } from "../router.js";
import { createButton } from "../ui/controls.js";
import { createIcon } from "../ui/icons.js";
import { createDirectoryInput } from "../ui/path-controls.js";
import { createEmptyState, createNotice, createSpinner, loadRegion } from "../ui/states.js";

const MAX_LOADED_TURNS = 20;

/** Creates one conversation turn: the question, the agent's steps, and the answer or error. */
function createTurn(question) {
  const steps = createStepList();
  const summary = h("summary", createSpinner(), "Exploring…");
  const outcome = h(".stack", { "aria-live": "polite" });
  const stepLog = h("details.step-log", { open: true }, summary, steps.element);
  function finishTurn(...content) {
    setChildren(summary, createIcon("right"), formatCount(steps.getStepCount(), "step"));
    stepLog.hidden = !steps.getStepCount();
    setChildren(outcome, content);
  }
  function showAnswer(answer) {
    answer.steps.forEach(steps.addStep);
    stepLog.open = false;
    finishTurn(renderAnswer(answer));
  }
  return {
    element: h("article.turn", h("h2", { dir: "auto" }, question), stepLog, outcome),
    addStep: steps.addStep,
    finishTurn,
    showAnswer,
  };
}

async function fetchConversation(id, signal) {
  const answers = [await postJson("answer", { id }, { signal })];
  while (answers[0].follows && answers.length < MAX_LOADED_TURNS) {
    const previousAnswer = await postJson("answer", { id: answers[0].follows }, { signal }).catch((error) => {
      if (error.status !== 404) throw error; // it may have been purged
    });
    if (!previousAnswer) break;
    answers.unshift(previousAnswer);
  }
  return answers;
}

export function renderAskPage(container, { path, params }, signal) {
  let previousAnswerId = path.slice(1) || null;
  let requestAbortController = null;
  const pageState = {
    title: "Ask",
    isShowingRoute: (route) => route.page === "ask" && previousAnswerId && route.path === `/${previousAnswerId}`,
  };
  const input = h("textarea", {
    rows: 1,
    value: params.q,
    required: true,
    maxlength: 10_000,
    "aria-label": "Question",
    placeholder: "Ask a question about your documents",
  });
  const [directoryInput, suggestions] = createDirectoryInput(params.in, { "aria-label": "In folder" });
  const submitButton = h("button.button.primary", createIcon("up"), "Ask");
  const stopButton = createButton("Stop", "close", () => requestAbortController.abort());
  const newQuestionLink = h(
    "a.button.ghost",
    { href: buildHash("ask"), hidden: !previousAnswerId },
    createIcon("plus"),
    "New question",
  );
  const turns = h("div");
  const thread = h(".thread", h(".column", turns));
  stopButton.hidden = true;

  function updateWithAutoScroll(updateContent) {
    const wasAtEnd = thread.scrollHeight - thread.scrollTop - thread.clientHeight < 80;
    updateContent();
    if (wasAtEnd) thread.scrollTop = thread.scrollHeight;
  }

  function recordAnswer(answer) {
    previousAnswerId = answer.id ?? previousAnswerId;
    newQuestionLink.hidden = false;
    input.placeholder = "Ask a follow-up";
    pageState.title = answer.question.slice(0, 80);
    const panelParams = { ...getCurrentRoute().params, q: null, in: null };
    if (answer.id) navigateTo(buildHash("ask", `/${answer.id}`, panelParams), { replace: true });
  }

  async function submitQuestion(question) {
    const turn = createTurn(question);
    if (!turns.querySelector(".turn")) setChildren(turns);
    turns.append(turn.element);
    turn.element.scrollIntoView();
    requestAbortController = new AbortController();
    submitButton.hidden = true;
    stopButton.hidden = false;
    try {
      const body = { question, folder: directoryInput.value.trim() || "/", after: previousAnswerId, stream: true };
      const requestSignal = AbortSignal.any([signal, requestAbortController.signal]);
      for await (const [eventName, data] of streamEvents("ask", body, requestSignal)) {
        if (eventName === "step") updateWithAutoScroll(() => turn.addStep(data));
        if (eventName === "error") throw new ApiError(data.error);
        if (eventName !== "answer") continue;
        turn.showAnswer(data);
        turn.element.scrollIntoView();
        return recordAnswer(data);
      }
      throw new ApiError("The connection closed before the answer was received.");
    } catch (error) {
      turn.finishTurn(error.name === "AbortError" ? createNotice("Stopped.") : createNotice(error.message, "error"));
      input.value ||= question; // restore the question for a retry
    } finally {
      if (document.activeElement === stopButton) input.focus();
      requestAbortController = null;
      submitButton.hidden = false;
      stopButton.hidden = true;
    }
  }

  const handleSubmit = (event) => {
    event.preventDefault();
    const question = input.value.trim();
    if (requestAbortController || !question || turns.hasAttribute("aria-busy")) return;
    input.value = "";
    input.focus();
    submitQuestion(question);
  };
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      input.form.requestSubmit();
    }
  });
  const toolbar = h(
    ".row.wrap",
    h("label.with-icon", createIcon("folder"), directoryInput, suggestions),
    h(".grow"),
    newQuestionLink,
    stopButton,
    submitButton,
  );
  container.append(
    h("h1.visually-hidden", "Ask"),
    thread,
    h(".column", h("form.composer", { onsubmit: handleSubmit }, input, toolbar)),
  );
  input.focus();

  if (previousAnswerId) {
    loadRegion(turns, async () => {
      const id = previousAnswerId;
      previousAnswerId = null; // if loading fails, the next question is not a follow-up
      const answers = await fetchConversation(id, signal);
      directoryInput.value = answers.at(-1).folder === "/" ? "" : answers.at(-1).folder;
      recordAnswer(answers.at(-1));
      return answers.map((answer) => {
        const turn = createTurn(answer.question);
        turn.showAnswer(answer);
        return turn.element;
      });
    }).then(() => turns.lastChild.scrollIntoView());
  } else {
    turns.append(
      createEmptyState(
        "ask",
        "Ask your documents",
        "The explorer searches, reads and follows references. Every quote in its answer is checked against the stored text.",
      ),
    );
  }
  return pageState;
}
