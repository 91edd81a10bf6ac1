from typeid import TypeID


def new_id(prefix: str) -> str:
    return str(TypeID(prefix))
