const target = document.getElementById("reference");
const { note, report, name } = JSON.parse(document.getElementById("examples").textContent);
// Never for a withdrawal or a new bundle, which a stray click must not make.
const examples = {
  getNote: note?.uid, listReports: note?.uid, postReport: note?.uid,
  getReport: report, resolve: name, getBundle: name,
};

fetch(target.dataset.document).then(async (answer) => {
  const spec = await answer.json();
  if (!answer.ok) throw new Error(spec.message);
  // The node refuses writes from another origin, and it may have several names.
  spec.servers = [{ url: new URL(".", location).href.slice(0, -1) }];
  for (const operation of Object.values(spec.paths).flatMap(Object.values)) {
    const example = examples[operation.operationId];
    if (example) operation.parameters.find((parameter) => parameter.required).example = example;
  }
  if (note) spec.components.schemas.ReportInput.example.revision = note.revision;
  SwaggerUIBundle({ domNode: target, spec, validatorUrl: null });
}).catch((error) => {
  target.textContent = `The API reference could not be loaded. ${error.message}`;
});
