// The signed-in user. The token is in sessionStorage, or in localStorage if the user chose to stay signed in.

const TOKEN_KEY = "corpuscle.token";
const tabChannel = new BroadcastChannel(TOKEN_KEY);

export const session = { user: null };
export const getToken = () => sessionStorage.getItem(TOKEN_KEY) ?? localStorage.getItem(TOKEN_KEY);

export function storeToken(token, isPersistent) {
  (isPersistent ? localStorage : sessionStorage).setItem(TOKEN_KEY, token);
}

export function clearToken() {
  sessionStorage.removeItem(TOKEN_KEY);
  localStorage.removeItem(TOKEN_KEY);
}

function resetApp() {
  clearToken();
  location.replace(location.pathname); // reloading discards the previous user's state, including the hash
}

export function signOut() {
  tabChannel.postMessage({ signedOut: true });
  resetApp();
}

/** Requests the token from the app's other tabs, so that a link opened in a new tab needs no second sign-in. */
export function requestTokenFromOtherTabs(onReceived) {
  tabChannel.addEventListener("message", ({ data }) => {
    if (!data.token || getToken()) return;
    storeToken(data.token, false);
    onReceived();
  });
  tabChannel.postMessage({ tokenRequested: true });
}

tabChannel.addEventListener("message", ({ data }) => {
  if (data.signedOut) resetApp();
  if (data.tokenRequested && session.user && getToken()) tabChannel.postMessage({ token: getToken() });
});
