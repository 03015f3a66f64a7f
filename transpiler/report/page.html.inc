R"html(<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>Block map</title>
<style>
:root { color-scheme: light dark; --paper: #fff; --panel: #f4f5f7; --ink: #1b2230;
        --faint: #626c7d; --rule: #d9dde4; --warn: #9a4b00; }
@media (prefers-color-scheme: dark) {
  :root { --paper: #14171c; --panel: #1e232b; --ink: #e6e9ee; --faint: #98a2b3;
          --rule: #363d49; --warn: #f3b562; }
}
* { box-sizing: border-box; }
[hidden] { display: none !important; }
body { margin: 0; height: 100vh; display: grid; grid-template: auto minmax(0, 1fr) / 330px minmax(0, 1fr);
       font: 13px/1.4 system-ui, sans-serif; color: var(--ink); background: var(--paper); }
header { grid-column: 1 / -1; padding: 12px 16px; border-bottom: 1px solid var(--rule); }
h1 { margin: 0; font-size: 17px; overflow-wrap: anywhere; }
h1 span, .faint { color: var(--faint); font-weight: normal; }
#figures { display: flex; flex-wrap: wrap; gap: 4px 32px; margin-top: 6px; }
#figures b { display: block; font-size: 16px; }
#warnings { max-height: 90px; overflow: auto; color: var(--warn); overflow-wrap: anywhere; }
#warnings div:first-child { margin-top: 6px; }
aside { display: flex; flex-direction: column; min-height: 0; background: var(--panel);
        border-right: 1px solid var(--rule); }
input, select, button { font: inherit; color: inherit; }
#search { margin: 12px 12px 6px; padding: 7px 9px; border: 1px solid var(--rule);
          border-radius: 5px; background: var(--paper); }
#count { padding: 0 12px 6px; }
#variables { flex: 1; overflow: auto; }
#variables button { display: flex; gap: 7px; align-items: center; width: 100%; padding: 3px 12px;
                    border: 0; background: none; cursor: pointer; text-align: left; }
#variables button:hover, #variables button[aria-pressed=true] { background: var(--rule); }
#variables i { flex: none; width: 11px; height: 11px; border-radius: 2px; }
#variables .name { flex: 1; overflow: hidden; text-overflow: ellipsis; white-space: pre; }
#variables .faint { white-space: nowrap; }
#detail { max-height: 45%; overflow: auto; padding: 10px 12px; border-top: 1px solid var(--rule);
          background: var(--paper); overflow-wrap: anywhere; }
.strip { display: flex; height: 14px; margin-top: 6px; }
.strip i { min-width: 1px; }
#scale { width: 90px; height: 11px; }
table { width: 100%; margin-top: 6px; border-collapse: collapse; text-align: right;
        font-variant-numeric: tabular-nums; }
th, td + td { padding-left: 6px; white-space: nowrap; }
th { color: var(--faint); font-weight: normal; }
main { display: flex; flex-direction: column; min-height: 0; }
#tools { display: flex; flex-wrap: wrap; gap: 4px 20px; align-items: center; padding: 10px 16px; }
#tools label { display: flex; gap: 6px; align-items: center; }
#view { flex: 1; overflow: auto; min-height: 0; }
canvas { position: sticky; top: 0; left: 0; display: block; }
#tip { position: fixed; max-width: 420px; padding: 7px 10px; border-radius: 5px;
       pointer-events: none; color: var(--paper); background: var(--ink); overflow-wrap: anywhere; }
@media (max-width: 760px) {
  body { grid-template: auto 30vh minmax(300px, 1fr) / minmax(0, 1fr); }
}
</style>
</head>
<body>
<header>
  <h1>Block map <span id="subtitle"></span></h1>
  <div id="figures"></div>
  <div id="warnings"></div>
  <noscript>This page needs JavaScript. The plan's block_map.txt has the same figures.</noscript>
</header>
<aside>
  <input id="search" type="search" placeholder="Search variables and blocks" autofocus
         aria-label="Search variables and blocks">
  <div id="count" class="faint" role="status"></div>
  <div id="variables"></div>
  <div id="detail" hidden></div>
</aside>
<main>
  <div id="tools">
    <label>Show <select id="measure">
      <option value="memory">pservers</option>
      <option value="traffic" id="traffic" hidden disabled>pservers' traffic</option>
      <option value="variables">variables</option>
    </select></label>
    <label>Order <select id="order">
      <option value="index">by index</option>
      <option value="fullest">fullest first</option>
      <option value="emptiest">emptiest first</option>
    </select></label>
    <label>Zoom <input id="zoom" type="range" min="0" max="12" step="0.5" value="0"></label>
    <label id="heat" class="faint" hidden>cold <span id="scale"></span> hot</label>
    <span id="legend" class="faint"></span>
  </div>
  <div id="view"><div id="extent">
    <canvas id="bars" role="img" aria-label="Each pserver or variable as a bar of its blocks"></canvas>
  </div></div>
</main>
<div id="tip" hidden></div>
<script id="map" type="application/json">@MAP@</script>
<script>@SCRIPT@</script>
</body>
</html>
)html"
