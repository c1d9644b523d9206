import json
import os
import random
from pathlib import Path

import pytest

import specialized_decode as sd

from .planner.plans import make_up, make_up_packed, make_up_quantized


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_comes_back_whole_however_it_was_saved_again(tmp_path, encoding):
    path = tmp_path / "my plan.json"
    make_up().save(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    plan = sd.Plan.load(path)
    assert plan == make_up() and plan.tokens == (1,) and plan.confirmed


@pytest.mark.parametrize(("version", "make"), [(1, make_up), (2, make_up_packed), (3, make_up_quantized)])
def test_each_format_version_still_opens_whole(version, make):
    path = Path(__file__).with_name(f"plan-v{version}.json")
    assert make().to_dict()["version"] == version
    assert sd.Plan.load(path) == make() and sd.Plan.load(path).to_dict() == json.loads(path.read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 4', "format version is 4"),
        ('"specialized-decode-plan"', '"other"', 'lacks "format"'),
        ('"skinny"', '"warp_drive"', "unknown tactic 'warp_drive'"),
        ('"rows": 8', '"rows": "8; evil()"', r"choices\[0\].tactic.rows must be a positive integer"),
        ('"rows": 8', '"rows": 0', "positive integer"),
        ('"rows": 8', '"height": 8', "unknown field 'height'"),
        ('"us": 6.5', '"us": NaN', "must be a number"),
    ],
)
def test_a_wrong_plan_names_its_fault(tmp_path, old, new, message):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(make_up().to_dict()).replace(old, new))
    with pytest.raises(sd.PlanError, match=message):
        sd.Plan.load(path)


def test_damage_never_gives_another_kind_of_error(tmp_path):
    whole, draw, path = make_up()._to_bytes(), random.Random(0), tmp_path / "plan.json"
    for cut in [0, *draw.sample(range(len(whole) - 2), 40)]:
        path.write_bytes(whole[:cut])
        with pytest.raises(sd.PlanError, match=r"plan\.json: it is (empty|not whole JSON)"):
            sd.Plan.load(path)
    for _ in range(200):
        data = node = make_up().to_dict()
        while True:
            key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or draw.random() < 0.3:
                break
            node = node[key]
        node[key] = draw.choice([-1, [[]], {"name": []}])
        path.write_text(json.dumps(data))
        with pytest.raises(sd.PlanError):
            sd.Plan.load(path)
    for missing in (tmp_path, tmp_path / "none.json"):
        with pytest.raises(sd.PlanError, match="cannot read"):
            sd.Plan.load(missing)


def test_a_save_that_fails_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    make_up().save(path := tmp_path / "plan.json")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(sd.PlanError, match="No space left"):
        make_up(tokens=2).save(path)
    assert sd.Plan.load(path) == make_up() and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
def test_saving_over_a_file_keeps_its_mode_and_the_draft_never_has_more(tmp_path, monkeypatch, mode):
    def noting_the_mode(*arguments):
        descriptor = real_open(*arguments)
        drafts.append(os.fstat(descriptor).st_mode & 0o777)
        return descriptor

    drafts, real_open = [], os.open
    make_up().save(path := tmp_path / "plan.json")
    path.chmod(mode)
    (link := tmp_path / "link.json").symlink_to(path)
    monkeypatch.setattr(os, "open", noting_the_mode)
    make_up(tokens=2).save(link)
    assert path.stat().st_mode & 0o777 == mode and sd.Plan.load(path).tokens == (2,)
    assert [draft & ~mode for draft in drafts] == [0]


def test_a_group_that_cannot_be_kept_passes_no_rights_to_another(tmp_path, monkeypatch):
    def refused(*_):
        raise PermissionError

    make_up().save(path := tmp_path / "plan.json")
    path.chmod(0o660)
    monkeypatch.setattr(os, "fchown", refused)
    make_up().save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_new_file_takes_the_usual_mode(tmp_path):
    make_up().save(tmp_path / "plan.json")
    (tmp_path / "other").touch()
    assert (tmp_path / "plan.json").stat().st_mode == (tmp_path / "other").stat().st_mode
