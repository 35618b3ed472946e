import contextlib
import gzip
import io
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zeroskip as zs

MATRIX = torch.tensor([[1.5, 0, 0, -2], [0, 0, 0, 0], [0, 300, 0.25, 0]])
BANNER = "%%MatrixMarket matrix coordinate real general\n"
MTX = BANNER + "% a comment\n3 4 4\n3 2 3e2\n1 1 1.5\n1 4 -2\n3 3 .25\n"
SMTX = "3, 4, 4\n0 2 2 4 \n0 3 1 2 \n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("matrices") / "layer.data"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return zs.read_matrix(path, **options)

    return read


def written(write, *arguments, **options):
    file = io.BytesIO()
    write(file, *arguments, **options)
    return file.getvalue()


def smtx_of(matrix):
    csr = scipy.sparse.csr_array(matrix)
    lines = (" ".join(map(str, numbers)) for numbers in (csr.indptr, csr.indices))
    return "\n".join([f"{matrix.shape[0]}, {matrix.shape[1]}, {csr.nnz}", *lines])


def every_encoding(matrix):
    sparse = scipy.sparse.coo_array(matrix)
    yield written(np.save, matrix)
    yield written(np.save, np.asfortranarray(matrix).astype(">f8"))
    yield written(np.savez_compressed, weight=matrix)
    yield written(scipy.io.mmwrite, matrix)
    yield written(scipy.io.mmwrite, sparse)
    yield gzip.compress(written(scipy.io.mmwrite, sparse))
    for name in ("csr", "csc", "coo", "dia"):
        yield written(scipy.sparse.save_npz, sparse.asformat(name), compressed=name == "csr")
    yield written(scipy.sparse.save_npz, sparse.tobsr((1, 2 - matrix.shape[1] % 2)))


@settings(max_examples=40)
@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([0, 0.3, 1]),
    st.sampled_from([0, 1, -1]),
    st.integers(0, 99),
)
def test_what_numpy_and_scipy_write_comes_back(read, rows, columns, density, mirror, seed):
    random = np.random.default_rng(seed)
    shape = (rows, rows if mirror else columns)
    matrix = (random.normal(size=shape) * (random.random(shape) < density)).astype(np.float32)
    if mirror:
        matrix = matrix + mirror * matrix.T
    for content in every_encoding(matrix):
        assert torch.equal(read(content), torch.from_numpy(matrix))
    assert torch.equal(read(smtx_of(matrix)), torch.from_numpy(matrix != 0).float())


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(("\ufeff" + text).encode("utf-16-be")),
        lambda text: "\n" + text.replace("\n", "\n \n\n"),
        lambda text: text.replace(" ", " \t ").replace("\n", "  \n "),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.rstrip(),
        lambda text: text + "\x1a",
        lambda text: text.upper(),
        lambda text: text.replace("3e2", "3.0D+02"),
        lambda text: text.replace("comment", "r\xe9sum\xe9").encode("latin-1"),
    ],
)
def test_other_ways_of_typing_give_the_same_matrix(read, retype):
    assert torch.equal(read(retype(MTX)), MATRIX)
    assert torch.equal(read(retype(SMTX)), (MATRIX != 0).float())


@pytest.mark.parametrize(
    ("kind", "body", "wanted"),
    [
        ("coordinate real general", "1 2 3\n1 2 1\n1 2 2\n1 1 0", [[0, 3]]),
        ("coordinate pattern symmetric", "2 2 2\n1 1\n2 1", [[1, 1], [1, 0]]),
        ("coordinate integer skew-symmetric", "2 2 2\n2 1 5\n2 2 7", [[0, -5], [5, 7]]),
        ("coordinate real symmetric", "2 2 1\n1 2 5", [[0, 5], [5, 0]]),
        ("coordinate real general", "1 2 0", [[0, 0]]),
        ("array real general", "2 2\n1\n2\n3\n4", [[1, 3], [2, 4]]),
        ("array real symmetric", "3 3\n1\n2\n3\n4\n5\n6", [[1, 2, 3], [2, 4, 5], [3, 5, 6]]),
        ("array real skew-symmetric", "3 3\n1\n2\n3", [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
    ],
)
def test_matrix_market_kinds(read, kind, body, wanted):
    assert read(f"%%MatrixMarket matrix {kind}\n{body}").tolist() == wanted


def csr_file(**changes):
    parts = {"format": "csr", "shape": [2, 2], "indptr": [0, 2, 3], "indices": [1, 1, 0], "data": [1, 2, 4]}
    return written(np.savez, **{**parts, **changes})


def test_npz_may_hold_repeated_indices_and_half_precision(read):
    assert read(csr_file(data=np.array([1, 2, 4], np.float16))).tolist() == [[0, 3], [4, 0]]


def test_dtype(read):
    wide = BANNER + "1 1 1\n1 1 1e300"
    assert read(wide, dtype=torch.float64).item() == 1e300
    with pytest.raises(zs.ZeroskipError, match=r"1e\+300 is too large for torch.float32"):
        read(wide)
    with pytest.raises(zs.ZeroskipError, match=r"too large for torch.float16"):
        read(written(np.save, np.array([[70_000]])), dtype=torch.float16)


def claiming(shape):
    return written(
        np.lib.format.write_array_header_1_0, {"descr": "<f8", "fortran_order": False, "shape": shape}
    )


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


BAD_FILES = {
    "cut short": [
        "",
        MTX[: MTX.rindex("3 3")],
        SMTX[:-4],
        gzip.compress(MTX.encode())[:-9],
        csr_file()[:-30],
        claiming((30_000, 30_000)),
        BANNER + "30000 30000 1000000000\n1 1 1",
        "%%MatrixMarket matrix array real symmetric\n30000 30000\n1",
        "1000000000, 1, 5\n0 1",
    ],
    "limit": [
        BANNER + "1000000 1000000 1\n1 1 1",
        BANNER + f"2 2 {10**20}\n1 1 1",
        "1000000, 1000000, 0\n0",
        claiming((10**6, 10**6)),
        zipped("x.npy", claiming((10**6, 10**6))),
        csr_file(shape=[2, 10**12]),
        gzip.compress(BANNER.encode() + b"%\n" * 10**6),
    ],
    "far longer": [gzip.compress(MTX.encode() + b" " * 10**7)],
    "out of the range": [
        MTX.replace("1 1 1.5", "0 1 1.5"),
        MTX.replace("1 4 -2", "1 5 -2"),
        SMTX.replace("0 3", "0 4"),
        csr_file(indices=[1, 7, 0]),
        csr_file(indices=[1, -1, 0]),
    ],
    "pointers": [SMTX.replace("0 2 2 4", "0 3 2 4"), csr_file(indptr=[0, 9, 3])],
    "line 5 holds '1,5'": [MTX.replace("1.5", "1,5")],
    "line 6 has 2 fields": [MTX.replace(" -2", "")],
    "1.5 for an index": [MTX.replace("1 1 1.5", "1.5 1 1")],
    "header promises 4": [MTX + "2 2 1\n"],
    "both triangles": [BANNER.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1"],
    "complex": [MTX.replace("real", "complex"), written(np.save, np.ones((2, 2), complex))],
    "never unpickled": [written(np.save, np.array([[print]], object))],
    "two sizes": [written(np.save, np.ones((2, 2, 2))), BANNER + "0 0 0"],
    "not one matrix": [written(np.savez, a=np.eye(2), b=np.eye(2))],
    "no .mtx": ["version https://git-lfs.github.com/spec/v1"],
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault_and_nothing_large_is_built(read, cause):
    for content in BAD_FILES[cause]:
        tracemalloc.start()
        with pytest.raises(zs.ZeroskipError, match=f"layer.data.*{cause}"):
            read(content)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 50e6


def test_missing_file(tmp_path):
    with pytest.raises(zs.ZeroskipError, match=r"absent.mtx: No such file"):
        zs.read_matrix(tmp_path / "absent.mtx")


SAMPLES = [MTX.encode(), SMTX.encode(), *every_encoding(MATRIX.numpy())]


@settings(max_examples=600)
@given(
    st.sampled_from(SAMPLES),
    st.floats(0, 1),
    st.integers(0, 3),
    st.binary(max_size=3) | st.sampled_from([b"9", b"-", b"\n"]),
)
def test_a_damaged_file_gives_a_matrix_or_our_error(read, sample, where, removed, inserted):
    at = int(where * len(sample))
    for content in (sample[:at], sample[:at] + inserted + sample[at + removed :]):
        with contextlib.suppress(zs.ZeroskipError):
            assert read(content).ndim == 2
