import pytest

from torchlr.data import reflection_scene
from torchlr.io import write_image
from torchlr.metrics import ncc
from train.evaluate_reflection import main


def test_scores_of_the_untouched_view_survive_shuffling(tmp_path, capsys):
    scene, folder = reflection_scene(0, (48, 64)), tmp_path / "reflection" / "street"
    (folder / "views").mkdir(parents=True)
    for index, view in enumerate(scene.views):
        write_image(folder / "views" / f"{index}.png", view)
    write_image(folder / "background.png", scene.background)
    write_image(folder / "reflection.png", scene.reflection)
    main(["scores", str(tmp_path), "--methods", "untouched"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "street" in line]
    expected = [ncc(scene.views[2], layer).item() for layer in scene[1:3]]
    assert [[float(row[1]), float(row[3])] for row in rows] == [pytest.approx(expected, 0.01)] * 2


def test_a_folder_without_data_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="none of the data"):
        main(["scores", str(tmp_path), "--methods", "untouched"])


def test_experiments_write_both_plots(tmp_path, monkeypatch):
    monkeypatch.setattr("train.evaluate_reflection.EXPERIMENT_SIZE", (16, 24))
    main(["experiments", "-o", str(tmp_path), "--methods", "untouched", "--scenes", "1"])
    assert {path.stem for path in tmp_path.iterdir()} == {"scene-distance", "non-planarity"}
