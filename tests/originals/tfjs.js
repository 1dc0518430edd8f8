// node tfjs.js COMMAND ARGUMENT...: real TF.js and its Node file handler. Prints the result as JSON.
const tf = require("@tensorflow/tfjs");
// The handler alone, which needs no native library.
const { NodeFileSystem } = require("@tensorflow/tfjs-node/dist/io/file_system");

const hex = (view) => Buffer.from(view.buffer, view.byteOffset, view.byteLength).toString("hex");

function describe(tensor) {
  const data = tensor.dtype === "string" ? tf.backend().readSync(tensor.dataId).map(hex) : hex(tensor.dataSync());
  return { dtype: tensor.dtype, shape: tensor.shape, data };
}

async function read(paths) {
  const { weightData, weightSpecs, ...rest } = await new NodeFileSystem(paths.length > 1 ? paths : paths[0]).load();
  const weights = Object.entries(tf.io.decodeWeights(weightData, weightSpecs));
  const isBinary = Buffer.isBuffer(rest.modelTopology);
  const info = isBinary ? null : tf.io.getModelArtifactsInfoForJSON({ ...rest, weightData, weightSpecs });
  if (isBinary) rest.modelTopology = hex(rest.modelTopology);
  return { ...rest, info, weights: Object.fromEntries(weights.map(([name, tensor]) => [name, describe(tensor)])) };
}

async function trainOn(path) {
  const model = await tf.loadLayersModel(new NodeFileSystem(path));
  const input = tf.ones([2, ...model.inputs[0].shape.slice(1)]);
  await model.trainOnBatch(input, tf.ones([2, ...model.outputs[0].shape.slice(1)]));
  return { iterations: model.optimizer.iterations, output: model.predict(input).arraySync() };
}

async function runGraph(path) {
  const model = await tf.loadGraphModel(new NodeFileSystem(path));
  return model.predict(tf.ones(model.inputs[0].shape.map((length) => Math.abs(length)))).arraySync();
}

const commands = {
  read: (...sources) => Promise.all(sources.map((source) => read(JSON.parse(source)))),
  train: (...paths) => Promise.all(paths.map(trainOn)),
  graph: (...paths) => Promise.all(paths.map(runGraph)),
};
tf.enableProdMode();
commands[process.argv[2]](...process.argv.slice(3)).then((result) => console.log(JSON.stringify(result)));
