from corpuscle.serve.routes.jobs import BatchCall, ScanCall

COMMON_FIELDS = {"folder", "snapshot", "max_tokens", "concurrency"}


def test_request_bodies_inherit_no_file_or_url_option():
    assert ScanCall.model_fields.keys() == COMMON_FIELDS | {"criterion", "exhaustive", "recall", "confidence", "seed"}
    assert BatchCall.model_fields.keys() == COMMON_FIELDS | {"questions", "each"}
    assert ScanCall.model_config["extra"] == BatchCall.model_config["extra"] == "forbid"
