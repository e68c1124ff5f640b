from edgespec import Library
from tests.office_files import saved, workbook


def test_a_folder_is_attached_and_every_file_is_listed(edgespec, model, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    for name in ("a", "b", "c", ".env"):
        (folder / name).write_text("x")
    (folder / "d.xlsx").write_bytes(saved(workbook(["Owls"])))
    result = edgespec("chat", "-m", model, "--max-tokens", "1", stdin="/attach notes\nWhat?\n")
    assert "Took a, b, c, d.xlsx\n" in result.err and "Left out .env (hidden)\n" in result.err
    with Library() as library:
        (file,) = library.load(library.latest().id).messages[0].files
    assert (file.name, file.text.split("\n")[-3:]) == ("notes/", ["[File: d.xlsx]", "[Sheet: Sheet]", "Owls"])
