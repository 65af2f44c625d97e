// Directory sharing: the indicator icon and the share dialog.

import { dispatchChangeEvent, postJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { getBaseName, isWithinDirectory } from "../format.js";
import { session } from "../session.js";
import { createButton, createIconButton, createSelect } from "../ui/controls.js";
import { showDialog } from "../ui/dialog.js";
import { createIcon } from "../ui/icons.js";
import { createNotice } from "../ui/states.js";

const ROLES = { reader: "Can read", owner: "Can change and share" };

export const fetchShares = async (directory, signal) =>
  (await postJson("shares", { folder: directory }, { signal })).items;

export function createSharedIndicator(shares, directory) {
  const recipientNames = shares.filter((share) => share.folder === directory).map((share) => share.with);
  const title = `Shared with ${recipientNames.join(", ")}`;
  return (
    recipientNames.length > 0 && h("span.shared", { role: "img", title, "aria-label": title }, createIcon("people"))
  );
}

export async function showShareDialog(directory) {
  const [{ users, groups }, shares] = await Promise.all([postJson("people"), fetchShares(directory)]);
  const list = h("ul.detail-list", { "aria-label": "Shared with" });
  const errorElement = h(".form-error");
  const recipientChoices = [
    ...users.filter((name) => name !== session.user.name).map((name) => [name, name]),
    ...groups.map((name) => [name, `${name} (group)`]),
  ];
  const recipientSelect = createSelect("Person or group", [["", "Person or group"], ...recipientChoices]);
  const roleSelect = createSelect("Role", Object.entries(ROLES));

  async function updateShare(route, body) {
    try {
      const response = await postJson(route, { folder: directory, ...body });
      renderShares(response.items);
      setChildren(errorElement);
      recipientSelect.value = "";
      dispatchChangeEvent();
    } catch (error) {
      setChildren(errorElement, createNotice(error.message, "error"));
    }
    recipientSelect.focus();
  }

  function renderShares(items) {
    const renderShare = (share) =>
      h(
        "li",
        h("strong.grow", share.with),
        h("span.muted", ROLES[share.role], share.folder !== directory && `, inherited from ${share.folder}`),
        share.folder === directory &&
          createIconButton(`Stop sharing with ${share.with}`, "close", () =>
            updateShare("unshare", { with: share.with }),
          ),
      );
    const effectiveShares = items.filter((share) => isWithinDirectory(directory, share.folder));
    setChildren(
      list,
      effectiveShares.length
        ? effectiveShares.map(renderShare)
        : h("li.muted", "Private: only its owner and administrators can see it."),
    );
  }

  renderShares(shares);
  recipientSelect.classList.add("grow");
  const shareButton = createButton(
    "Share",
    null,
    () =>
      recipientSelect.value
        ? updateShare("share", { with: recipientSelect.value, role: roleSelect.value })
        : recipientSelect.focus(),
    "primary",
  );
  const content = [
    h(
      "p.muted",
      "A share applies to everything in the folder and its subfolders, including earlier versions and deleted files.",
    ),
    h(".row.wrap", recipientSelect, roleSelect, shareButton),
    errorElement,
    list,
  ];
  await showDialog({ title: `Share “${getBaseName(directory)}”`, content, cancelLabel: "Close" });
}
