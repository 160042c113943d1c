const domNode = document.getElementById("swagger-ui");
// Left on, the validator would send the spec's address to an outside service.
SwaggerUIBundle({ domNode, url: domNode.dataset.spec, validatorUrl: null });
