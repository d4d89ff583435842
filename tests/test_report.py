import shutil
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from conftest import QUICK, small
from scipy.spatial.distance import pdist
from scipy.stats import binomtest
from sklearn.metrics import roc_curve

import carjax
from carjax.data.photo import Photo
from carjax.models.saved import SavedModel
from carjax.report.intervals import bootstrap, wilson
from carjax.report.plots import classical_scaling
from carjax.report.published import published_figures
from carjax.report.saliency import Saliency

HOSTILE = ["<img src=x onerror=alert(1)>", "$\\frac{$ & _x", "宝马 \x07'\"><script>"]
PLOTS = (
    "losses validation accuracy_by_level accuracy_by_viewpoint accuracy_by_make reliability"
    " attribute_max_speed attribute_type roc_easy roc_medium roc_hard feature_map"
)
SHEETS = "confusions mistakes top5 attributes pairs neurons attention"


@pytest.fixture(scope="module")
def odd_run(photos, tmp_path_factory):
    """A run with awkward names, whose photos are then moved."""
    folder = tmp_path_factory.mktemp("odd [1]")
    (folder / "data").mkdir()
    files = [shutil.copy(p, folder / f"data/<b>{n}.jpg").name for n, p in enumerate(photos[:30])]
    labels = {"image": files, "make": HOSTILE * 10, "model": HOSTILE * 10}
    pl.DataFrame(labels).write_csv(folder / "data/photos.csv")
    changes = QUICK | {"data.root": folder / "data/photos.csv", "model.backbone": "tiny_vit"}
    run = carjax.train(small("custom", changes), folder / "run")
    (folder / "data").rename(folder / "moved")
    carjax.Report(run, folder / "moved").write()
    return run


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("which", ["run", "odd_run"])
def test_the_page_is_whole_offline_and_fits_the_screen(which, width, browser, request):
    file = request.getfixturevalue(which).workdir / "report.html"
    page, asked = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: asked.append(message.text))
    page.goto(file.as_uri())
    assert [url for url in asked if not url.startswith("data:")] == [page.url]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 20 and min(widths) > 0
    assert page.locator("script").count() == 0
    assert str(file.parents[1]) not in page.content()
    if which == "odd_run":
        assert all(name in page.inner_text("body") for name in HOSTILE[:2])


def test_a_large_backbone_gets_fewer_maps(run):
    report = carjax.Report(run)
    assert len(report.attention().tiles) == 4
    report.summary["parameters"] = 316_000_000
    assert [len(report.attention(count).tiles) for count in (None, 3)] == [1, 3]


def test_every_figure_is_a_file_and_names_stay_text_in_it(run, odd_run):
    expected = {f"{name}.{suffix}" for name in PLOTS.split() for suffix in ("svg", "pdf")}
    expected |= {f"{name}.jpg" for name in SHEETS.split()}
    assert expected <= {path.name for path in (run.workdir / "figures").iterdir()}
    plot = ElementTree.parse(odd_run.workdir / "figures/accuracy_by_make.svg")
    assert all(name in "".join(plot.getroot().itertext()) for name in HOSTILE[:2])


def test_the_report_outlives_its_photos(odd_run, cli):
    before = (odd_run.workdir / "report.html").read_text()
    status, _, errors = cli("report", odd_run.workdir)
    assert (status, "missing" in errors) == (0, False)
    assert (odd_run.workdir / "report.html").read_text().count("<img") == before.count("<img")
    assert "not a finished run" in cli("report", odd_run.workdir / "model")[2]


def test_the_evidence_adds_up_to_the_metrics(run):
    tested = carjax.Report(run).tested
    means = dict(tested.answers.group_by("name").agg(pl.mean("score")).rows())
    assert means["year"] == pytest.approx(run.metrics["test/year/top1"])
    assert means["max_speed"] == pytest.approx(run.metrics["attributes/max_speed/mae"])
    years = tested.answers_to("year").drop_nulls("score")
    assert ((years["truth"] == years["predicted"]) == years["score"].cast(bool)).all()
    pairs, cars = tested.pairs.filter(difficulty="hard"), tested.photos["car"]
    assert ((cars[pairs["first"]] == cars[pairs["second"]]) == pairs["same"]).all()
    accuracy = run.metrics["verification/hard/joint_bayesian/accuracy"]
    assert (pairs["same"] == pairs["accepted"]).mean() == pytest.approx(accuracy)
    curve = tested.roc.filter(difficulty="hard", method="joint_bayesian")
    expected = np.interp(curve["false_accepts"], *roc_curve(pairs["same"], pairs["llr"])[:2])
    np.testing.assert_allclose(curve["true_accepts"], expected, atol=1e-4)


def test_a_neurons_photos_are_those_that_excite_it_most(run):
    report = carjax.Report(run)
    table = carjax.load_table(small()).filter(split="test")
    kept = report.tested.photos.head(len(table))
    assert kept["id"].equals(table["id"])
    strongest = kept["car"][int(report.tested.embeddings[:, 3].argmax())]
    assert report.neurons([3]).tiles[0].lines[0].startswith(strongest)
    with pytest.raises(carjax.CarjaxError, match="from 0 to 31"):
        report.neurons([32])


def test_the_model_is_seen_to_look_where_the_photo_differs_from_plain_gray(run):
    pixels = np.full((60, 60, 3), 128, np.uint8)
    pixels[40:, :20] = np.random.default_rng(0).choice([1, 255], (20, 20, 3))
    saliency = Saliency(SavedModel.load(run.workdir))
    # A model whose one answer is the contrast in the photo.
    saliency._logits = lambda views: np.array([[np.std(view), 0] for view in views])
    heat = saliency(Photo.open(pixels), None)
    assert np.unravel_index(heat.argmax(), heat.shape) == (5, 0)
    assert heat[:2].max() < heat.max() / 100


@pytest.mark.parametrize(("hits", "count"), [(0, 7), (7, 7), (3838, 4021)])
def test_wilsons_interval_is_scipys(hits, count):
    expected = binomtest(hits, count).proportion_ci(method="wilson")
    np.testing.assert_allclose(wilson(hits / count, count), expected, atol=1e-6)


def test_the_bootstrap_counts_a_group_once_however_many_photos_it_has():
    hits = (np.arange(400) < 280)[:, None]
    np.testing.assert_allclose(
        bootstrap(50 * hits, np.full((400, 1), 50)), wilson(0.7, 400), atol=0.01
    )


def test_scaling_keeps_the_distances_of_points_on_a_plane():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(20, 2)) @ rng.normal(size=(2, 9)) + 5
    np.testing.assert_allclose(pdist(classical_scaling(points)), pdist(points))


def test_published_figures_stand_only_beside_their_own_split(run):
    official = {"name": "compcars", "split": "official 70/30", "synthetic": False}
    pairs = dict.fromkeys(("easy", "medium", "hard"), 20_000)
    assert len(published_figures(official, pairs)) == 4
    assert len(published_figures(official, pairs | {"hard": 900})) == 1
    for change in ({"split": "unofficial"}, {"synthetic": True}, {"name": "custom"}):
        assert published_figures(official | change, pairs) == {}
    report = carjax.Report(run)
    assert "95.88%" not in str(report.headlines())
    report.summary["dataset"] |= official
    assert "95.88%" in str(report.headlines())
