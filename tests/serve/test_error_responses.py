from corpuscle.models.chat.liveness import build_timeout_error
from corpuscle.serve.error_responses import describe_error


def test_model_timeout_is_reported_to_a_user_without_the_server_address():
    status, message = describe_error(build_timeout_error("the model server at http://llm/v1", 40), is_admin=False)
    assert (status, message) == (503, "the model server is not answering; try again, or tell an admin")
