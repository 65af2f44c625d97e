// Entry point. Renders the sign-in page until a token is accepted, then the application shell.

import { apiEvents, postJson } from "./api.js";
import { renderSignInPage } from "./pages/sign-in.js";
import { clearToken, getToken, requestTokenFromOtherTabs, session } from "./session.js";
import { renderShell } from "./shell.js";
import { loadRegion } from "./ui/states.js";

const appElement = document.getElementById("app");
const SESSION_EXPIRED_KEY = "corpuscle.ended";

async function startApp() {
  await loadRegion(appElement, async () => {
    if (getToken()) {
      try {
        session.user = await postJson("me");
        return renderShell();
      } catch (error) {
        if (error.status !== 401) throw error;
        clearToken();
        sessionStorage.setItem(SESSION_EXPIRED_KEY, "yes");
      }
    }
    const hasExpired = sessionStorage.getItem(SESSION_EXPIRED_KEY);
    sessionStorage.removeItem(SESSION_EXPIRED_KEY);
    return renderSignInPage(startApp, hasExpired && "Your token is no longer accepted. Sign in again.");
  });
  appElement.querySelector(".sign-in input")?.focus();
}

// Reloading clears the displayed data and preserves the URL, so the user returns to it after signing in.
apiEvents.addEventListener("unauthorized", () => session.user && location.reload());

await startApp();
if (!getToken()) requestTokenFromOtherTabs(startApp);
