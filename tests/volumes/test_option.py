from torpor.cli.commands.sandboxes import settings


def test_the_volume_option_also_takes_dockers_form():
    given = ["/a=one", "/b=two:ro", "three:/c", "four:/d/e:ro"]
    assert settings(volumes=given)["volumes"] == {
        "/a": "one",
        "/b": "two:ro",
        "/c": "three",
        "/d/e": "four:ro",
    }
