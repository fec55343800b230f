from hostprep.jobs.fetching import distinct_names, fetch


def test_fetched_folders_keep_their_last_name_unless_another_folder_or_a_result_has_it():
    folders = ["/w/sft/checkpoints", "/w/dpo/checkpoints", "/w/out", "/w/final", "/final"]
    assert list(distinct_names(folders, taken={"final"}).values()) == [
        "sft/checkpoints",
        "dpo/checkpoints",
        "out",
        "w/final",
        "_root/final",
    ]


def test_a_second_fetch_brings_only_what_is_new_and_no_checkpoint(fleet, tmp_path):
    fleet.write_job()
    fleet.start()
    fleet["node1"].put({"/data/runs/demo/model": "weights", "/data/runs/demo/checkpoint-2/model": "old"})
    with fleet.command("job fetch") as hosts:
        fetch(hosts, "demo", tmp_path / "results", None)
        fleet["node1"].put({"/data/runs/demo/logs/eval": "0.5"})
        again = fetch(hosts, "demo", tmp_path / "results", None)["node1"]
    assert (again.files, again.size) == (["logs/eval", "model"], 3)
    assert (tmp_path / "results/model").read_text() == "weights"
