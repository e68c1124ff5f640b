from PySide6.QtGui import QGuiApplication, QImage

from tests.seeing import drawing, make_seeing_model, saved


def test_pictures_are_pasted_dropped_or_attached_and_wait_for_a_model_that_sees(user, model, tmp_path):
    for seed in (1, 2, 3):
        drawing(seed).save(tmp_path / f"{seed}.png")
    (tmp_path / "bad.jpg").write_bytes(b"no picture")
    user.load(model)
    QGuiApplication.clipboard().setImage(QImage.fromData(saved(drawing(0))))
    user.type("Message", "What?")
    user.press("Ctrl+V")
    user.find("Remove picture 1")
    for count, name in enumerate(("1.png", "2.png"), 2):
        user.drop(tmp_path / name)
        user.find(f"Remove picture {count}")
    user.will_pick(tmp_path / "3.png")
    user.click("Attach files")
    user.find("Remove picture 4")
    user.drop(tmp_path / "bad.jpg")
    user.until(lambda: user.sees("bad.jpg is damaged"))
    user.click("Remove picture 3")

    user.click("Send")
    user.until(lambda: user.sees("cannot see pictures"))
    assert user.workspace.library.chats() == []
    user.restart()
    user.until_idle()
    user.load(str(make_seeing_model(tmp_path / "seeing")))
    user.configure({"Longest reply, in tokens": "2"})
    user.click("Send")
    user.until(lambda: user.workspace.chat.id and not user.workspace.job)

    asked = user.saved().messages[0]
    assert asked.content == "What?"
    assert [picture.pixels().tobytes() for picture in asked.images] == [drawing(n).tobytes() for n in (0, 1, 3)]
    assert (len(user.all("Picture")), user.all("Remove picture 1")) == (3, [])
    assert not list((user.workspace.library.folder / "unsent").iterdir())
    thumbnail = user.find("Picture", 0)
    colours = {colour for n in (0, 1, 3) for _, colour in drawing(n).getcolors()}
    user.until(lambda: thumbnail.grab().toImage().pixelColor(72, 40).toTuple()[:3] in colours)
