// The matrix was on the front page once, and links to its filters lead on to where it is now.
"use strict";

if (location.hash === "#matrix" || /[?&](family|cause|verdict|device|differs|unfold)=/.test(location.search)) {
  location.replace(`matrix.html${location.search}`);
}
