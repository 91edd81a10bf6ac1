const target = document.getElementById("reference");
SwaggerUIBundle({ domNode: target, url: target.dataset.document, validatorUrl: null });
