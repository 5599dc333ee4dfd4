import numpy as np
import pytest
import torch

from torchlr.data import BurstFolder, ClipFolder, Generated, MatrixFolder, MatrixItem, collate
from torchlr.io import VideoWriter, write_image


def write_levels(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for level, name in enumerate(names):
        write_image(folder / f"{name}.png", torch.full((3, 8, 12), level, dtype=torch.uint8))


def levels(images):
    return (255 * images.mean((-3, -2, -1))).round().tolist()


@pytest.mark.parametrize("cache", [False, True])
def test_generated_items_follow_their_seeds(cache):
    made = []
    data = Generated(lambda seed: made.append(seed) or -seed, range(5, 8), cache)
    assert [*data, *data] == [-5, -6, -7] * 2
    assert len(made) == (3 if cache else 6)


def test_collate_stacks_tensors_and_keeps_the_rest():
    item = MatrixItem(torch.ones(6, 2), frame_shape=(2, 3))
    batch = collate([item, item])
    assert (batch.matrix.shape, *batch[1:]) == ((2, 6, 2), None, None, (2, 3))
    with pytest.raises(ValueError, match="different shapes"):
        collate([item, item._replace(mask=torch.ones(6, 2))])


def test_matrix_files(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1, np.nan], [3, 4]], ">f8"))
    (tmp_path / "é b").mkdir()
    np.savez(
        tmp_path / "é b/b", matrix=np.eye(2, dtype=int), low_rank=np.eye(2), frame_shape=[1, 2]
    )
    (tmp_path / "._a.npy").write_text("a stray file")
    first, second = MatrixFolder(tmp_path)
    assert first.mask.tolist() == [[True, False], [True, True]]
    assert first.low_rank is second.mask is None
    assert (second.matrix.dtype, second.frame_shape) == (torch.float32, (1, 2))
    assert torch.equal(second.low_rank, torch.eye(2).double())


def test_bad_matrix_files_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"holds no \.npy"):
        MatrixFolder(tmp_path)
    np.save(tmp_path / "0.npy", np.array([{}]))
    np.savez(tmp_path / "1.npz", np.eye(2))
    (tmp_path / "2.npz").write_bytes((tmp_path / "1.npz").read_bytes()[:50])
    (tmp_path / "3.npy").touch()
    for index in range(4):
        with pytest.raises(ValueError, match=rf"cannot read .*{index}\.np"):
            MatrixFolder(tmp_path)[index]


def test_clips_cover_videos_and_folders(tmp_path):
    write_levels(tmp_path / "road/input", ["f1", "f2", "f3", "f10", "f11"])
    write_levels(tmp_path / "road/groundtruth", "ab")
    with VideoWriter(tmp_path / "film.mp4", 25) as video:
        for _ in range(2):
            video.write(torch.zeros(3, 16, 16))
    film, *road = ClipFolder(tmp_path, length=3)
    assert film.shape == (2, 3, 16, 16)
    assert [levels(clip) for clip in road] == [[0, 1, 2], [2, 3, 4]]
    item = MatrixFolder(tmp_path / "road", max_side=6)[0]
    assert item.frame_shape == (4, 6)
    torch.testing.assert_close(item.matrix, torch.arange(5.0).expand(24, 5) / 255)


def test_bursts_keep_their_layers_out_of_the_views(tmp_path):
    write_levels(tmp_path / "a", ["1", "2", "background", "Reflection"])
    write_levels(tmp_path / "b", ["reflection", "background"])
    write_levels(tmp_path / "b/views", "xyz")
    write_levels(tmp_path / "b/results", "xy")
    write_levels(tmp_path / "c", "xy")
    a, b, c = BurstFolder(tmp_path)
    assert [levels(part) for part in a] == [[0, 1], 2, 3]
    assert [levels(part) for part in b] == [[0, 1, 2], 1, 0]
    assert c.background is None
