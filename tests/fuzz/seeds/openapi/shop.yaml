# Also the document of tests/e2e/server/tools/test_openapi.py.
openapi: 3.0.3
info: {title: Shop, version: 1.0}
servers:
  - url: /{version}
    variables: {version: {default: v1}}
x-argument: {a: [1, é]}
x-paged: &paged
  in: query
  schema: {type: integer, minimum: 0, exclusiveMinimum: true}
paths:
  /orders:
    get:
      operationId: listOrders
      tags: [orders]
      summary: List orders
      description: |
        The newest
        come first.

        This paragraph is too much.
      parameters:
        - {<<: *paged, name: "page[size]"}
        - {name: country, in: query, required: yes, schema: {type: string, enum: [se, no]}}
        - {name: ids, in: query, explode: false, schema: {type: array, items: {type: integer}}}
        - {name: X-Trace, in: header, schema: {type: string}}
        - {name: X-Key, in: header, required: true, schema: {type: string}}
      responses:
        200:
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Order"}}
  /orders/{id}:
    parameters: [{$ref: "#/components/parameters/id"}]
    put:
      operationId: replace-order
      tags: [orders]
      requestBody:
        required: true
        content:
          application/xml: {}
          application/json:
            schema: {$ref: "#/components/schemas/Order"}
    delete:
      operationId: twin
      tags: [orders]
    trace:
      operationId: trace
  /orders/{id}/refunds:
    post:
      operationId: refund
      tags: [money]
      parameters: [{$ref: "#/components/parameters/id"}]
      requestBody:
        content:
          application/x-www-form-urlencoded:
            schema:
              properties: {cents: {type: integer}, from: {type: string, pattern: "(?<"}}
  /pets:
    post:
      operationId: addPet
      requestBody:
        content:
          application/vnd.pet+json:
            schema: {$ref: "#/components/schemas/Pet"}
    put:
      operationId: addPhoto
      requestBody:
        content:
          multipart/form-data:
            schema:
              properties: {photo: {type: string, format: binary}}
    patch:
      operationId: knot
      parameters: [{name: knot, in: query, schema: {$ref: "#/components/schemas/Knot"}}]
  /left-out:
    get: {operationId: elsewhere, parameters: [{$ref: "common.yaml#/id"}]}
    put: {operationId: dangling, requestBody: {$ref: "#/components/requestBodies/None"}}
    post: {operationId: replace_order}
    head: {operationId: far, servers: [{url: /other}]}
    delete: {operationId: twin, parameters: [{name: session, in: cookie, required: true}]}
components:
  parameters:
    id: {name: id, in: path, required: true, schema: {type: integer}}
  schemas:
    Record:
      type: object
      required: [created]
      properties:
        id: {type: integer}
        created: {type: string, readOnly: true}
    Order:
      allOf:
        - $ref: "#/components/schemas/Record"
        - required: [lines]
          properties:
            note: {type: string, nullable: true}
            lines: {type: array, items: {$ref: "#/components/schemas/Line"}}
    Line:
      type: object
      xml: {name: line}
      properties:
        count: {type: integer, maximum: +9}
        part: {nullable: true, allOf: [{$ref: "#/components/schemas/Line"}]}
    Pet:
      discriminator: {propertyName: kind}
      oneOf: [{$ref: "#/components/schemas/Cat"}]
    Cat:
      allOf:
        - $ref: "#/components/schemas/Pet"
        - {required: [lives], properties: {lives: {type: integer}}}
    Knot:
      anyOf: [{$ref: "#/components/schemas/Knot"}, {type: string}]
