"""Confirmation pages, as a browser without scripts would send them."""

import html
import re

from django.contrib.admin.utils import quote


def list_url(model):
    return f"/admin/{model._meta.label_lower.replace('.', '/')}/"


def page_url(record):
    return f"{list_url(record)}{quote(record.pk)}/change/"


def verb_url(target, verb):
    """For a model, a record, or a list of ticked records."""
    if isinstance(target, list):
        return f"{list_url(target[0])}do/{verb}/?{'&'.join(f'id={it.pk}' for it in target)}"
    return f"{list_url(target)}{'' if isinstance(target, type) else f'{target.pk}/'}do/{verb}/"


def words(response):
    assert response.status_code == 200, response.text
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def listed(client, model, **query):
    return client.get(list_url(model), query).context["cl"].result_list


def stored(model, answer):
    return model.objects.get(uid=answer["id"])


def look_up(client, text):
    return words(client.get("/admin/changes/event/cursor/", {"cursor": text}))


class Form:
    def __init__(self, client, url):
        self.client, self.url = client, url
        self.read(client.get(url))

    def read(self, response):
        self.text, self.response = words(response), response
        self.hidden = dict(re.findall('type="hidden" name="(.*?)" value="(.*?)"', response.text))

    def submit(self, **data):
        """The form stays as it was opened, unless the answer is the form again."""
        self.response = self.client.post(self.url, self.hidden | data, follow=True)
        if 'class="verb"' in self.response.text:
            self.read(self.response)
        return words(self.response)
