// The token sign-in page.

import { postJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { storeToken } from "../session.js";
import { createCheckbox, createField } from "../ui/controls.js";
import { LOGO_URL } from "../ui/icons.js";
import { createNotice } from "../ui/states.js";

const INVALID_TOKEN_MESSAGE = "That token was not accepted. Check it, or ask your administrator for a new one.";

export function renderSignInPage(onSignedIn, message) {
  document.title = "Sign in – Corpuscle";
  const input = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const rememberCheckbox = createCheckbox("Stay signed in on this device");
  const errorElement = h(".form-error", message && createNotice(message, "warning"));
  const handleSubmit = async (event) => {
    event.preventDefault();
    const token = input.value.trim().replace(/^Bearer\s+/i, "");
    try {
      if (!/^[!-~]+$/.test(token)) throw new Error(INVALID_TOKEN_MESSAGE); // not a valid HTTP header value
      await postJson("me", {}, { token });
      storeToken(token, rememberCheckbox.control.checked);
      onSignedIn();
    } catch (error) {
      setChildren(errorElement, createNotice(error.status === 401 ? INVALID_TOKEN_MESSAGE : error.message, "error"));
      input.select();
    }
  };
  return h(
    "main.sign-in",
    h(
      "form.card.stack",
      { onsubmit: handleSubmit },
      h("img", { src: LOGO_URL, alt: "", width: 44, height: 44 }),
      h("div", h("h1", "Sign in to Corpuscle"), h("p.muted", "Browse, search and question your team's documents.")),
      createField("Token", input),
      rememberCheckbox,
      errorElement,
      h("button.button.primary", "Sign in"),
    ),
    h("p.muted", "No token? An administrator can create one with ", h("code", "corpuscle users add"), "."),
  );
}
