import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxnet as jn

BITS = np.random.default_rng(0).integers(2, size=(5, 16))
SPINS = 2 * BITS - 1
FRAME = pd.DataFrame(BITS)
IMAGES = (255 * BITS).astype(np.uint8).reshape(5, 4, 4)

FORMATS = {
    "spins.npy": lambda path: np.save(path, SPINS),
    "images.npy": lambda path: np.save(path, IMAGES),
    "with labels.npz": lambda path: np.savez(path, x=BITS.astype(bool), y=np.arange(5)),
    "bare.csv": lambda path: np.savetxt(path, SPINS, delimiter=";"),
    "pandas.csv": lambda path: FRAME.to_csv(path),
    "numbered.csv": lambda path: FRAME.to_csv(path, index=False),
    "label.csv": lambda path: FRAME.add_prefix("p").assign(Label=7).to_csv(path, index=False),
    "named.tsv": lambda path: FRAME.set_axis(list("vwxyz")).to_csv(path, sep="\t", header=False),
    "a.xlsx": lambda path: FRAME.to_excel(path),
    "frames.gif": lambda path: Image.fromarray(IMAGES[0]).save(
        path, save_all=True, append_images=[Image.fromarray(image) for image in IMAGES[1:]]
    ),
}


@pytest.mark.parametrize("file", FORMATS)
def test_formats(tmp_path, file):
    FORMATS[file](tmp_path / file)
    np.testing.assert_array_equal(jn.load_patterns(tmp_path / file), SPINS)


@pytest.mark.parametrize("end", [0, 16])
@pytest.mark.parametrize("pixels", [SPINS, 200 * BITS + np.arange(16) + 20])
def test_a_column_of_classes_is_not_a_pixel(tmp_path, pixels, end):
    path, table = tmp_path / "p.csv", np.insert(pixels, end, [0, 1, 2, 3, 3], axis=1)
    np.savetxt(path, table, "%d", ",")
    with pytest.warns(UserWarning, match="label_column"):
        np.testing.assert_array_equal(jn.load_patterns(path), SPINS)
    np.testing.assert_array_equal(jn.load_patterns(path, label_column=end), SPINS)
    np.testing.assert_array_equal(jn.load_patterns(path, label_column=False, threshold=None), table)


def test_classes_beside_colour_pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(30, 48))
    np.save(tmp_path / "p.npy", np.column_stack([np.arange(30) % 10, pixels]))
    with pytest.warns(UserWarning, match="first of the 49"):
        np.testing.assert_array_equal(jn.load_patterns(tmp_path / "p.npy", threshold=None), pixels)


def test_a_folder_of_unlike_images(tmp_path):
    Image.fromarray(IMAGES[0]).convert("RGB").save(tmp_path / "a.png")
    Image.fromarray(IMAGES[1].astype(np.uint16) * 257).save(tmp_path / "b.tif")
    ink = np.zeros((4, 4, 4), np.uint8)
    ink[..., 3] = 255 - IMAGES[2]
    Image.fromarray(ink).save(tmp_path / "c.png")
    np.testing.assert_array_equal(jn.load_patterns(tmp_path), SPINS[:3])

    Image.fromarray(IMAGES[3].repeat(2, 0).repeat(3, 1)).save(tmp_path / "d.bmp")
    with pytest.raises(jn.InputError, match=r"d\.bmp.*shape="):
        jn.load_patterns(tmp_path)
    np.testing.assert_array_equal(jn.load_patterns(tmp_path, shape=(4, 4)), SPINS[:4])


def test_a_short_row_is_refused(tmp_path):
    (tmp_path / "p.csv").write_text("1,0,1,1\n0,1,1\n")
    with pytest.raises(jn.InputError, match="Value 4 of pattern 2"):
        jn.load_patterns(tmp_path / "p.csv")
