R"html(<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Tuning report</title>
<style>
:root { color-scheme: light dark; --paper: #fff; --ink: #1b2230; --faint: #626c7d; --rule: #d9dde4; }
@media (prefers-color-scheme: dark) {
  :root { --paper: #14171c; --ink: #e6e9ee; --faint: #98a2b3; --rule: #363d49; }
}
body { max-width: 960px; margin: 0 auto; padding: 16px; font: 14px/1.4 system-ui, sans-serif;
       color: var(--ink); background: var(--paper); }
h1 { margin: 0 0 6px; font-size: 19px; }
p { margin: 2px 0; overflow-wrap: anywhere; }
h1 + p { font-weight: bold; }
svg { width: 100%; margin-top: 12px; }
text { font-size: 13px; fill: var(--faint); }
.middle { text-anchor: middle; }
.end { text-anchor: end; }
.grid { stroke: var(--rule); }
.error { stroke: var(--faint); stroke-width: 1.5; }
pre { padding: 8px; border: 1px solid var(--rule); white-space: pre-wrap; overflow-wrap: anywhere; }
.past { fill: #d55e00; opacity: 0.08; }
path.limit { stroke: #d55e00; stroke-width: 2; stroke-dasharray: 6 4; }
text.limit { fill: #d55e00; font-weight: bold; }
.best { --edge: var(--ink); --inside: #009e73; }
.fits { --edge: #0072b2; --inside: #0072b2; }
.dropped { --edge: #0072b2; --inside: var(--paper); }
.big { --edge: #d55e00; --inside: #d55e00; }
.failed { --edge: var(--faint); --inside: var(--rule); }
circle { stroke: var(--edge); stroke-width: 2; fill: var(--inside); fill-opacity: 0.8; }
i { display: inline-block; width: 8px; height: 8px; border: 2px solid var(--edge);
    border-radius: 50%; background: var(--inside); }
#legend { margin-bottom: 16px; text-align: center; color: var(--faint); }
#legend i { margin-left: 18px; }
#table { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 10px; border-bottom: 1px solid var(--rule); text-align: right; }
th { color: var(--faint); font-weight: normal; }
th:last-child, td:last-child { min-width: 10em; text-align: left; overflow-wrap: anywhere; }
tr:target { background: var(--rule); }
</style>
</head>
<body>
<h1>Tuning report</h1>
@SUMMARY@
@CHART@
<div id="legend"><i class="best"></i> best <i class="fits"></i> measured
  <i class="dropped"></i> dropped early <i class="big"></i> too big
  <i class="failed"></i> failed or hung<br>
  A line spans two standard errors each way, by the noise of one trial.</div>
@DIMENSIONS@
<div id="table"><table>
@TABLE@</table></div>
</body>
</html>
)html"
