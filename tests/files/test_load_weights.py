import gzip

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import jaxnet as jn
from jaxnet.files import reading

# A sends 1.5 to B; B sends 2 to C; C sends -0.25 to A and 4 to itself.
W = np.array([[0, 0, -0.25], [1.5, 0, 0], [0, 2, 4]])
EDGES = "pre,post,weight\nA,B,1.5\nB,C,2\nC,A,-0.25\nC,C,4\n"
LABELLED = ",A,B,C\nA,0,1.5,0\nB,0,0,2\nC,-0.25,0,4\n"
BARE = "0,1.5,0\n0,0,2\n-0.25,0,4\n"

SAVED_AS = {
    "clean": lambda text: text,
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "semicolons": lambda text: text.replace(",", ";"),
    "byte-order mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "title": lambda text: "Wiring, 2024\n\nSecond draft\n" + text.replace("\n", ",\n"),
    "padded title": lambda text: "Wiring,,,\n,,,\n" + text,
    "comment": lambda text: "# one, two, three, four, five\n" + text,
    "blank rows": lambda text: text.replace("\n", "\n\n,,\n  \n"),
    "padding": lambda text: text.replace(",", " ,  "),
    "margin": lambda text: "".join(f",{line}\n" for line in text.splitlines()),
    "quotes": lambda text: "".join(f'"{line}"\n'.replace(",", '","') for line in text.split()),
    "minus sign": lambda text: text.replace("-", "\u2212"),
}


@pytest.fixture
def load(tmp_path):
    def load(text, *arguments, **options):
        (tmp_path / "w.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return jn.load_weights(tmp_path / "w.csv", *arguments, **options)

    return load


def check(loaded, matrix=W, labels="ABC"):
    assert loaded.labels == (labels and tuple(labels))
    weights = loaded.weights
    if isinstance(weights, jn.Sparse):  # by SciPy, which has nothing to compile
        entries = (
            np.asarray(weights.values),
            (np.asarray(weights.rows), np.asarray(weights.columns)),
        )
        found = scipy.sparse.coo_array(entries, weights.shape).toarray()
    else:
        found = weights.matrix
    np.testing.assert_allclose(found, matrix, rtol=1e-7)


@pytest.mark.parametrize("change", SAVED_AS)
def test_a_file_means_the_same_however_it_was_saved(load, change):
    check(load(SAVED_AS[change](EDGES)))
    check(load(SAVED_AS[change](LABELLED), "pre"))
    if change != "title":  # two cells above three could be a header
        check(load(SAVED_AS[change](BARE), "pre"), labels=None)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (EDGES.upper(), {}),
        (EDGES.replace("pre,post,weight", "pre_root_id,post_root_id,syn_count"), {}),
        (EDGES.replace("pre,post,weight", "bodyId_pre,bodyId_post,Weight (nS)"), {}),
        (EDGES.replace("pre,post", "node1,node2"), {"rows": "pre"}),
        (EDGES.replace("pre,post,weight", "x,y,z"), {"columns": ("X", "y", "z")}),
        (EDGES.replace("pre,post,weight", "x,y,z"), {"columns": (0, 1, 2)}),
        (EDGES.partition("\n")[2], {"columns": (0, 1, 2)}),
        ("# " + EDGES.replace(",", "  "), {}),
        (EDGES.replace("C,C,4", "C,C,1\nC,c,3"), {"match_case": False}),
        (EDGES + "A,C,\n", {"missing": 0}),
        (EDGES.encode("utf-16"), {"encoding": "utf-16"}),
        (",w,target,source\n0,1.5,B,A\n1,2,C,B\n2,-0.25,A,C\n3,4,C,C", {}),
        ("from\\to,C,B,A\nA,0,1.5,0\nB,2,0,0\nC,4,0,-0.25", {"rows": "pre"}),
        (LABELLED.replace(",A,B,C", ",a,b,c"), {"rows": "pre"}),
        (LABELLED[1:], {"rows": "pre"}),
        (LABELLED[1:].replace(",", " "), {"rows": "pre"}),
        (LABELLED.partition("\n")[2], {"rows": "pre"}),
        ("A,B,C\n" + BARE, {"rows": "pre"}),
        (",A,B,C\n0,0,1.5,0\n1,0,0,2\n2,-0.25,0,4", {"rows": "pre"}),
        (",A,B,C\nA,,1.5,\nB,,,2\nC,-0.25,,4", {"rows": "pre", "missing": 0}),
        (",A,B,C\nA,0,0,-0.25\nB,1.5,0,0\nC,0,2,4", {"rows": "post"}),
    ],
)
def test_layouts(load, text, options):
    check(load(text, **options))


def test_tables_without_names(load):
    check(load("0,1,2\n" + BARE, "pre"), labels=None)
    check(load(BARE.replace(",", " "), "pre"), labels=None)
    check(load(pd.DataFrame(W).to_csv(), "post"), labels="012")
    check(
        load("NaN,1,1\n1,NaN,2\n1,2,NaN", "pre", missing=0), [[0, 1, 1], [1, 0, 2], [1, 2, 0]], None
    )


def test_rows_and_columns_may_differ_in_number(load):
    check(load(",C,B\nA,1,2\nB,3,4", "pre"), [[0, 0, 0], [2, 4, 0], [1, 3, 0]])


def test_names_are_kept_exactly(load):
    a, b = "720575940600000001", "720575940600000002"
    for gap in ("", "\n"):
        check(load(f"pre,post\n{b},{a}\n{gap}{b},{a}\n"), [[0, 2], [0, 0]], (a, b))
    check(load("pre,post\nNA,None\n"), [[0, 0], [1, 0]], ("NA", "None"))
    check(load("pre,post\n007,10\n"), [[0, 0], [1, 0]], ("007", "10"))
    check(load("pre,post\n10,9.0\n9,10.0"), [[0, 1], [1, 0]], ("9", "10"))
    names = ("neuron 1", "neuron 2")
    check(
        load(pd.DataFrame([[1, 2], [3, 4]], names, names).to_csv(), "post"), [[1, 2], [3, 4]], names
    )


def test_thousands(load):
    text = "pre;post;weight\nA;A;1.234\n"
    check(load(text, decimal=","), [[1234]], "A")
    check(load(text, decimal="."), [[1.234]], "A")
    check(load(text + "A;A;0,5"), [[1234.5]], "A")


def test_where(load):
    text = "pre,post,weight,Type\nA,B,1, Chemical\nA,B,2,gap\nB,C,4,gap\n"
    check(load(text, where={"type": "chemical"}), [[0, 0], [1, 0]], "AB")
    check(load(text, where={"TYPE": ["chemical", "GAP"]}), [[0, 0, 0], [3, 0, 0], [0, 4, 0]])


@pytest.mark.parametrize("cells", ["C", ["c*"], [2], slice(2, None), np.array([0, 0, 1], bool)])
def test_inhibitory_cells_send_negative_weights(load, cells):
    expected = [[0, 0, -0.25], [1.5, 0, 0], [0, 2, -4]]
    check(load(EDGES, inhibitory=cells), expected)
    check(load(LABELLED, "pre", inhibitory=cells), expected)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (BARE, {}, "rows="),
        (LABELLED, {}, "rows="),
        (EDGES.replace("pre,post", "node1,node2"), {}, "'node1' is presynaptic"),
        (EDGES.partition("\n")[2], {}, "columns="),
        (EDGES.replace("weight", "distance"), {}, "'distance'.*columns="),
        (EDGES + "A,B,1,5\n", {}, "Line 6 has more cells"),
        (EDGES + "\n" * 200 + "A,B,1,5\n", {}, "line 206"),
        (EDGES + "\nA,B,many\n", {}, "Line 7, column 3 has 'many'"),
        (EDGES + "Total,,7.25\n", {}, "Line 6 doesn't name two cells"),
        (EDGES + "A,C,\n", {}, "from 'A' to 'C'.*missing=0"),
        (EDGES + "A,C,inf\n", {}, "infinite"),
        (EDGES + "a,C,1\n", {}, "'A', 'a'.*match_case"),
        (EDGES + "7.20576E+17,C,1\n", {}, "rounded"),
        (EDGES, {"inhibitory": ["D"]}, "'D'"),
        (EDGES, {"where": {"type": "chemical"}}, "header has 'pre'"),
        (EDGES, {"where": {"pre": "Z"}}, "has 'A', 'B', 'C'"),
        (EDGES, {"name": "W"}, "doesn't apply"),
        (EDGES.encode("utf-16"), {}, "encoding="),
        ("pre,post,weight\n", {}, "no rows"),
        ("", {}, "empty"),
        ("pre;post;weight\nA;B;1,234", {}, "decimal="),
        ("pre,post,via\nA,B,chemical\nA,B,gap junction", {}, "where="),
        ("pre,post,type\nA,B,chemical\nA,B,", {"where": {"type": "chemical"}}, "Line 3 has no"),
        (LABELLED[:-3], {"rows": "pre"}, "missing=0"),
        (LABELLED + "Total,0,0,0", {"rows": "pre"}, "not a cell"),
        (LABELLED + "A,0,0,0", {"rows": "pre"}, "'A' are repeated"),
        (LABELLED.replace(",A,B,C", ",x,y,z"), {"rows": "pre"}, "share no label"),
        (BARE + "1,2,3", {"rows": "pre"}, "4 rows of 3"),
        ("0,1,2,3\n1,0,0,5\n2,7,0,0\n3,0,0,0", {"rows": "pre"}, "labels or weights"),
    ],
)
def test_doubt_is_an_error(load, text, options, message):
    with pytest.raises(jn.InputError, match=message):
        load(text, **options)


def save_hdf5(path, matrix):
    """As MATLAB's `save -v7.3` does."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file["#refs#/a"] = np.eye(2)
        if scipy.sparse.issparse(matrix):
            group = file.create_group("W")
            group.attrs["MATLAB_sparse"] = 3
            group.update(data=matrix.data, ir=matrix.indices, jc=matrix.indptr.astype(np.uint64))
        else:
            file["model/W"] = matrix.T


SPARSE = scipy.sparse.csc_array(W)
FORMATS = {
    "a.npy": lambda path: np.save(path, W),
    "a.npz": lambda path: np.savez(path, W=W, bias=np.ones(3), note=np.array({})),
    "sparse.npz": lambda path: scipy.sparse.save_npz(path, SPARSE),
    "a.mat": lambda path: scipy.io.savemat(path, {"W": W, "tau": 1.0, "note": "text"}),
    "struct.mat": lambda path: scipy.io.savemat(path, {"model": {"W": W, "tau": 1.0}}),
    "sparse.mat": lambda path: scipy.io.savemat(path, {"W": SPARSE}),
    "new.mat": lambda path: save_hdf5(path, W),
    "sparse new.mat": lambda path: save_hdf5(path, SPARSE),
    "a.mtx": lambda path: scipy.io.mmwrite(path, W),
    "sparse.mtx": lambda path: scipy.io.mmwrite(path, SPARSE),
    "a.txt.gz": lambda path: np.savetxt(path, W, header="the weights of run 3"),
    "a.xlsx": lambda path: pd.DataFrame(W).to_excel(path, header=False, index=False, startrow=2),
}


@pytest.mark.parametrize("file", FORMATS)
def test_formats(tmp_path, file):
    FORMATS[file](tmp_path / file)
    loaded = jn.load_weights(tmp_path / file, "post")
    check(loaded, labels=None)
    assert isinstance(loaded.weights, jn.Sparse if "sparse" in file else jn.Dense)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:30])
    with pytest.raises(jn.InputError, match=file):
        jn.load_weights(tmp_path / file, "post")


def test_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "w.xlsx") as book:
        for sheet, matrix in {"chemical": W, "gap": 2 * W}.items():
            frame = pd.DataFrame(matrix, list("ABC"), list("ABC"))
            frame.to_excel(book, sheet_name=sheet, startrow=2, startcol=1)
    check(jn.load_weights(tmp_path / "w.xlsx", "post", "Gap"), 2 * W)
    with pytest.raises(jn.InputError, match=r"'chemical', 'gap'.*name="):
        jn.load_weights(tmp_path / "w.xlsx", "post")


def test_unsigned_counts_do_not_wrap(tmp_path):
    np.save(tmp_path / "w.npy", np.full((2, 2), 200, np.uint8))
    check(jn.load_weights(tmp_path / "w.npy", "pre", inhibitory=1), [[200, -200]] * 2, None)


def test_limits(tmp_path, monkeypatch):
    with (tmp_path / "w.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(jn.TooLargeError, match="150,000,000"):
        jn.load_weights(tmp_path / "w.npy", "pre")
    monkeypatch.setattr(reading, "MAX_VALUES", 10)
    (tmp_path / "w.csv.gz").write_bytes(gzip.compress(EDGES.encode()))
    with pytest.raises(jn.TooLargeError):
        jn.load_weights(tmp_path / "w.csv.gz")
