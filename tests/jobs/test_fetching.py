from hostprep.jobs.fetching import distinct_names


def test_fetched_folders_keep_their_last_name_unless_another_folder_or_a_result_has_it():
    folders = ["/w/sft/checkpoints", "/w/dpo/checkpoints", "/w/out", "/w/final", "/final"]
    assert list(distinct_names(folders, taken={"final"}).values()) == [
        "sft/checkpoints",
        "dpo/checkpoints",
        "out",
        "w/final",
        "_root/final",
    ]
