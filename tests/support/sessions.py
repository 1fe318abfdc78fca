"""Sessions, in which a request sends only what is new."""

from support.server import Completion, generate_body


def open_session(server, **options):
    response = server.post("/open_session", {"capacity_of_str_len": 1000, **options})
    assert response.ok, response.text
    return response.json()


def close_session(server, session):
    response = server.post("/close_session", {"session_id": session})
    assert response.ok, response.text


def turn(server, history, new_ids, new_tokens=5, **session):
    """The prompt of the completion is all that the model should have seen."""
    body = generate_body(new_ids, new_tokens, -1, session_params=session)
    response = server.post("/generate", body)
    assert response.ok, response.text
    completion = Completion.parse(history + new_ids, response.json())
    assert completion.meta["prompt_tokens"] == len(completion.prompt)
    return completion
