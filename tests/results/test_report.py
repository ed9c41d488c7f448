"""Checks the HTML pages in Chromium against the tables beside them."""

import csv
import shutil
from contextlib import suppress

import numpy as np
import pytest
from fake_results import (
    BIT_COUNT,
    SIZE,
    TASK,
    generate_trial,
    make_box_mask,
    make_delayed_labels,
    make_numbered_image,
    read_page_data,
)
from playwright.sync_api import expect, sync_playwright

from surgseg.context import GESTURES
from surgseg.inference.results import Result, read_summary, save_results, write_study
from surgseg.media.drawing import assign_object_colors, assign_state_colors

VIEWPORTS = {"laptop": {"width": 1366, "height": 768}, "phone": {"width": 390, "height": 844}}
MARKUP = "</script><b>bold</b>"
FRAMES_PER_HOUR = 3600 * 30
WARNING = "The model does not know the scene. Fit one with `surgseg adapt`."

DECODE_FRAME_NUMBER = f"""async () => {{
  const video = document.querySelector("video");
  while (video.seeking || video.readyState < 2) await new Promise(requestAnimationFrame);
  await new Promise(requestAnimationFrame);
  const context = new OffscreenCanvas({SIZE[1]}, {SIZE[0]}).getContext("2d");
  context.drawImage(video, 0, 0);
  const getLevel = (_, bit) => context.getImageData(16 * bit + 8, {SIZE[0] - 8}, 1, 1).data[0];
  const levels = Array.from({{ length: {BIT_COUNT} }}, getLevel);
  return levels.reduce((sum, level, bit) => sum + ((level > 128) << bit), 0);
}}"""
GET_READINGS = """() => [...document.querySelectorAll(".reading")].map(reading =>
  [".chip, .value:not(:has(.chip))", ".confidence", ".reason", ".label"]
    .map(selector => reading.querySelector(selector)?.textContent))"""
GET_CELLS = "rows => rows.map(row => [...row.children].map(cell => cell.textContent))"


def generate_moving_objects():
    """Yield a surgical clip that is visible from frame 31 to 60, and a grasper that always is."""
    for number in range(1, 121):
        masks = {"clip": make_box_mask(number, 20) & (30 < number <= 60), "leftgrasper": make_box_mask(number, 70)}
        yield Result(number, (number - 1) / 30, masks, None, make_numbered_image(number))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root, frames = tmp_path_factory.mktemp("study"), range(1, 161)
    results = generate_trial(frames, fps=30000 / 1001, reason=MARKUP)
    save_results(
        results, root / "complete", labels=make_delayed_labels(frames), about={"source": "videos/<i>trial.avi"}
    )
    save_results(generate_trial(range(1, 301, 5)), root / "sparse #2")
    save_results(generate_trial(frames, unknown_frames=range(61, 101)), root / "partly")
    save_results(generate_trial(frames, unknown_frames=frames), root / "unknown", overlay=False)
    save_results(generate_trial(range(301, 361)), root / "late")
    with suppress(OSError):
        results = generate_trial([*range(1, 31), *range(121, 151)], error=OSError("The disk is full"))
        save_results(results, root / "incomplete")
    ood_entries = {"warnings": [WARNING], "unfamiliar": {"frames": 30, "spans": [[3.0, 3.967]]}}
    save_results(generate_moving_objects(), root / "objects", about=ood_entries)
    image_frames = [1, *range(FRAMES_PER_HOUR - 124, FRAMES_PER_HOUR, 5)]
    save_results(generate_trial(range(1, FRAMES_PER_HOUR, 5), image_frames=image_frames), root / "hour")
    write_study(root, failures={"broken": "broken.avi holds no frames."})
    return root


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        # The last flag lets a test read the pixels of a local video.
        flags = ["--no-pings", "--disable-quic", "--allow-file-access-from-files"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture(scope="module", params=VIEWPORTS)
def tab(browser, request):
    page = browser.new_page(viewport=VIEWPORTS[request.param], has_touch=request.param == "phone")
    yield page
    page.close()


@pytest.fixture
def open_page(tab, study):
    """Open a page, and fail the test on a script error, a network request or horizontal overflow."""
    violations = []

    def record_request(request):
        if not request.url.startswith("file:"):
            violations.append(request.url)

    def record_error(error):
        violations.append(error.stack)

    def navigate(name, file_name="report.html"):
        tab.goto((study / name / file_name).as_uri())
        tab.wait_for_selector(".reading, #trials tr")
        assert tab.evaluate("document.documentElement.scrollWidth") == tab.viewport_size["width"]
        return tab

    tab.on("pageerror", record_error)
    tab.on("request", record_request)
    yield navigate
    tab.remove_listener("pageerror", record_error)
    tab.remove_listener("request", record_request)
    assert not violations


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def get_frame(page):
    """Return the frame number that the page displays, after checking that the video shows that frame."""
    video_frame = page.evaluate(DECODE_FRAME_NUMBER)
    displayed_frame = int(page.text_content("#timestamp").split()[-1])
    assert video_frame == displayed_frame % 2**BIT_COUNT
    return displayed_frame


def press_keys(page, *keys):
    """Return the frame number after each key press."""
    frames = []
    for key in keys:
        page.keyboard.press(key)
        frames.append(get_frame(page))
    return frames


def check_readings(page, context_rows):
    """Check that the panel shows the current frame's row of context.csv, and return the labels that it shows."""
    frame = get_frame(page)
    row = [row for row in context_rows if int(row["frame"]) <= frame][-1]
    *states, gesture = page.evaluate(GET_READINGS)
    for state, (value, confidence, reason, _) in zip(TASK.states, states, strict=True):
        expected_confidence = row[f"{state}_confidence"] and f"{float(row[f'{state}_confidence']):.0%} sure"
        assert (value, confidence, reason) == (row[state], expected_confidence, row[f"{state}_reason"])
    assert gesture[:3] == ([row["gesture"], "80% sure", GESTURES[row["gesture"]]] if row["gesture"] else [None, "", ""])
    return [label for *_, label in states if label]


def check_viewer_is_sticky(page):
    for scroll_top in (0, 700, 99999):
        page.evaluate("top => scrollTo(0, top)", scroll_top)
        for selector, min_height in (("#video", 130), ("#timeline", 50)):
            bounds = page.locator(selector).bounding_box()
            assert bounds["y"] >= 0
            assert min_height <= bounds["height"] <= page.viewport_size["height"] - bounds["y"]
        assert page.eval_on_selector("#plot", "plot => plot.scrollHeight <= plot.clientHeight")
    page.evaluate("scrollTo(0, 0)")


def get_timeline_point(page, fraction, row=0):
    """Return the position of a fraction of the duration, in a timeline without labels."""
    script = "(plot, name) => +getComputedStyle(plot).getPropertyValue(name)"
    margin, height = (page.eval_on_selector("#plot", script, name) for name in ("--margin", "--row-height"))
    width = page.locator("#timeline").bounding_box()["width"]
    return {"x": margin + fraction * (width - margin), "y": (row + 1) * height - 5}


def get_timeline_color(page, fraction, row):
    script = "(canvas, { x, y }) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
    return "#" + bytes(page.eval_on_selector("#timeline", script, get_timeline_point(page, fraction, row))[:3]).hex()


def get_measure_cells(page, column):
    return page.eval_on_selector_all(f"#measures [data-column={column}]", GET_CELLS)[0][1:]


def test_event_click_seeks_to_event(open_page, study):
    page = open_page("complete")
    events, context = read_rows(study / "complete/events.csv"), read_rows(study / "complete/context.csv")
    cells = page.eval_on_selector_all("#events tr", GET_CELLS)
    assert page.locator("#events-card th").all_inner_texts() == ["Time", "Frame", "Event", "Hand", "Object"]
    assert len(cells) == len(events) == 9
    assert ["hand-over", "right to left", "needle"] in [row[2:] for row in cells]
    for row, (time, _, kind, *_), event in zip(page.locator("#events tr").all(), cells, events, strict=True):
        row.click()
        assert (get_frame(page), kind) == (int(event["frame"]), event["kind"])
        assert float(time.removeprefix("0:")) == pytest.approx(float(event["time"]), abs=0.0056)
        assert len(check_readings(page, context)) == kind.startswith("needle")  # only the needle's labels are delayed
    check_viewer_is_sticky(page)


def test_keys_and_buttons_step_and_jump(open_page, study):
    page, context = open_page("complete"), read_rows(study / "complete/context.csv")
    for frame in range(2, 8):
        assert press_keys(page, "ArrowRight") == [frame]
        check_readings(page, context)
    assert press_keys(page, "ArrowLeft", "Shift+ArrowRight", "End", "ArrowRight", "Home") == [6, 36, 160, 160, 1]
    assert press_keys(page, "e", "e", "Shift+E", "u", "u", "u", "Shift+U") == [16, 26, 16, 36, 156, 156, 36]
    assert press_keys(page, "d") == [56]
    assert check_readings(page, context) == ["labelled in"]
    assert press_keys(page, "ArrowRight", "ArrowRight") == [57, 58]
    assert check_readings(page, context) == []
    for button, frame in (("Previous frame", 57), ("event", 66), ("disagreement", 146), ("unsure", 156)):
        page.get_by_role("button", name=button).click()
        assert get_frame(page) == frame
    assert {"Space", "←", "E", "D", "U", "Shift"} <= set(page.locator("#shortcuts kbd").all_inner_texts())


def test_panel_stays_synchronized_on_hover_click_and_pause(open_page, study):
    page, context = open_page("partly"), read_rows(study / "partly/context.csv")
    page.hover("#timeline", position=get_timeline_point(page, 0.8))
    assert get_frame(page) == 1
    assert check_readings(page, context) == []
    page.click("#timeline", position=get_timeline_point(page, 40.5 / 160))
    assert get_frame(page) == pytest.approx(41, abs=1)
    assert check_readings(page, context) == []
    page.keyboard.press("Space")
    page.wait_for_function("document.querySelector('video').currentTime > 1.6")
    page.keyboard.press("Space")
    expect(page.locator("#play-label")).to_have_text("Play")
    assert get_frame(page) > 42
    assert check_readings(page, context) == []


def test_panel_follows_native_video_seek(open_page, study):
    page = open_page("partly")
    assert get_frame(page) == 1
    page.evaluate("document.querySelector('video').currentTime = 4.02")
    expect(page.locator("#timestamp")).to_contain_text("frame 121")
    assert get_frame(page) == 121
    assert check_readings(page, read_rows(study / "partly/context.csv")) == []


def test_user_text_is_not_markup(open_page):
    page = open_page("complete")
    assert page.inner_text("h1") == "<i>trial.avi"
    assert not page.query_selector("b, i")


def test_measures_have_descriptions_and_baselines(open_page, study):
    page, summary = open_page("complete"), read_summary(study / "complete")
    assert not page.query_selector(".notice")
    assert page.locator("#video-legend .chip").all_inner_texts() == ["left grasper", "right grasper"]
    assert all(page.locator("#measures section p").all_inner_texts())
    assert all(page.locator("#measures .baseline").all_inner_texts())
    assert get_measure_cells(page, "hand_over_count")[0] == "1"
    assert float(get_measure_cells(page, "leftgrasper_tip_path")[0]) == summary["motion"]["leftgrasper"]["path"]
    score, baseline = get_measure_cells(page, "agreement_macro")
    assert float(score) == summary["agreement"]["macro"]
    # Two states are constant. The other two are 0 in 85 and in 117 of the 160 frames.
    assert float(baseline.split()[0]) == pytest.approx((2 + 85 / 320 + 117 / 320) / 4, abs=0.001)


def test_partly_unknown_result_shows_intervals_and_is_not_ranked(open_page, study):
    page = open_page("partly")
    assert "unknown for 25% of the time. No grasper is in view" in page.inner_text(".notice")
    assert get_timeline_color(page, 50 / 160, row=0) == assign_state_colors(["needle"])["needle"]
    assert press_keys(page, "u", "u") == [36, 61]
    check_readings(page, read_rows(study / "partly/context.csv"))
    assert not page.query_selector(".range")
    check_viewer_is_sticky(page)


def test_unknown_result_without_video_shows_not_measured(open_page):
    page = open_page("unknown")
    assert page.locator(".notice strong").all_text_contents() == ["States unknown for 100% of the time. ", "No video. "]
    assert get_measure_cells(page, "grasp_count")[0] == "not measured"
    assert "Not measured" in page.inner_text("#events")
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#timestamp") == "0:00.03 frame 2"
    assert page.is_hidden("#video")


def test_incomplete_result_shows_notice_and_gap(open_page):
    page = open_page("incomplete")
    notice = page.locator(".notice")
    assert "The disk is full" in notice.inner_text()
    assert "run it again" in notice.inner_text()
    assert notice.bounding_box()["y"] < 100
    assert "missing frames" in page.inner_text("#timeline-legend")
    assert get_timeline_color(page, 0.5, row=2) in ("#ffffff", "#9aa3b0")
    assert press_keys(page, "End", "Shift+ArrowLeft", "ArrowRight") == [150, 30, 121]
    check_viewer_is_sticky(page)


def test_navigation_with_late_first_frame(open_page):
    assert press_keys(open_page("late"), "Home", "ArrowRight", "End") == [301, 302, 360]


def test_missing_video_shows_notice(open_page, study, tmp_path):
    shutil.copy(study / "complete/report.html", tmp_path)
    expect(open_page(tmp_path).locator(".notice")).to_contain_text("Keep overlay.mp4 in the same directory")


def test_hour_long_report_is_small_and_frame_accurate(open_page, study):
    page, context = open_page("hour"), read_rows(study / "hour/context.csv")
    assert "60:00" in page.inner_text("#subtitle")
    assert (study / "hour/report.html").stat().st_size < 2e6
    frames = press_keys(page, "End", "+", "+", "Shift+E", "ArrowLeft")
    assert [FRAMES_PER_HOUR - frame for frame in frames] == [4, 4, 4, 19, 24]
    check_readings(page, context)
    check_viewer_is_sticky(page)


def test_result_without_task_shows_object_visibility_area_and_path(open_page):
    page = open_page("objects")
    assert page.inner_text(".notice") == f"Unfamiliar scene. {WARNING.replace('`', '')}"
    color = assign_object_colors(["clip", "leftgrasper"])["clip"]
    assert [get_timeline_color(page, fraction, row=0) == color for fraction in (0.2, 0.3, 0.45, 0.55)] == [0, 1, 1, 0]
    assert press_keys(page, "e") == [31]
    assert "1.04% of the frame" in page.locator(".reading").first.inner_text()
    assert press_keys(page, "e") == [61]
    assert "not in view" in page.locator(".reading").first.inner_text()
    assert press_keys(page, "u") == [91]
    assert page.locator(".reading .unmeasured").count() == 2
    assert get_measure_cells(page, "clip_in_view")[0] == "33.3%"
    assert get_measure_cells(page, "clip_centre_path")[0] == "0.208"
    assert page.locator("#paths figcaption").all_inner_texts() == ["clip, centre", "left grasper, tip"]
    check_viewer_is_sticky(page)


def test_index_matches_trial_table(open_page, study):
    page, trials = open_page(".", "index.html"), read_rows(study / "trials.csv")
    for column in ("seconds", "leftgrasper_tip_path", "grasp_count"):
        texts = page.locator(f"#trials [data-column={column}]").all_inner_texts()
        expected = [float(trial[column] or "nan") for trial in trials]
        actual = [float(text) if text[0].isdigit() else np.nan for text in texts]
        assert actual == pytest.approx(expected, rel=0.005, nan_ok=True)
    durations = [float(trial["seconds"]) for trial in trials if trial["status"] == "complete"]
    assert float(page.inner_text("#medians [data-column=seconds]")) == pytest.approx(np.median(durations), rel=0.005)
    assert "broken.avi holds no frames" in page.inner_text("#notices")
    assert page.locator(".status").count() == 5


def test_index_sorts_and_links_reports(open_page):
    page = open_page(".", "index.html")
    page.get_by_role("button", name="recording").click(click_count=2)
    assert page.locator("#trials a").all_inner_texts()[:2] == ["hour", "sparse #2"]
    page.get_by_role("link", name="sparse #2").click()
    expect(page.locator("#subtitle")).to_contain_text("60 frames")


def test_object_and_state_colors_are_disjoint(tmp_path):
    names = [f"object {number}" for number in range(9)] + ["needle", "touching", "in", "loose", "unknown"]
    assert not set(assign_object_colors(names).values()) & set(assign_state_colors(names).values())
    save_results(generate_trial([1]), tmp_path, overlay=False)
    assert dict(read_page_data(tmp_path / "report.html")["objectColors"]) == assign_object_colors(
        ["leftgrasper", "rightgrasper"]
    )
